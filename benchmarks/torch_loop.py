"""Many Mutual DDQN runs on Atari, as one tight PyTorch loop. It takes a job as JSON, and prints
its steps a second.

It has what a careful author would give it: ALE's native pools stepping at once, each frame sent
and stored once on the GPU, all runs and members in one batch, `torch.compile`, CUDA graphs, fused
Adam, and learning in a stream of its own while the games step. It neither evaluates nor saves.
"""

import json
import os
import sys
import time
from contextlib import nullcontext

import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from torch.nn import functional

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
MEMBERS, STACK, SIDE, ILLEGAL = 2, 4, 84, -1e20
CONVOLUTIONS = ((32, STACK, 8, 4), (64, 32, 4, 2), (64, 64, 3, 1))  # Filters, inputs, size, stride.
FEATURES, HIDDEN = 64 * 7 * 7, 512
WARM_ROUNDS = 3


def initial_weights(runs, actions):
    """A weight and a bias for each layer, each as [runs, members, ...]."""
    shapes = [(filters, inputs, size, size) for filters, inputs, size, _ in CONVOLUTIONS]
    shapes += [(HIDDEN, FEATURES), (actions, HIDDEN)]
    return [
        (2 * torch.rand(runs, MEMBERS, *part) - 1) / float(np.prod(shape[1:])) ** 0.5
        for shape in shapes
        for part in (shape, shape[:1])
    ]


def q_values(weights, frames, legal):
    """From [batch, runs, stack, side, side] to [runs, members, batch, actions]."""
    (runs, members), x = weights[0].shape[:2], frames.flatten(1, 2) / 255
    for layer, (*_, stride) in enumerate(CONVOLUTIONS):
        kernel, bias = weights[2 * layer].flatten(0, 2), weights[2 * layer + 1].flatten()
        groups = runs * members if layer else runs  # The members read the same frames.
        x = functional.conv2d(x, kernel, bias, stride, groups=groups).relu()
    x = x.reshape(len(frames), runs * members, FEATURES).transpose(0, 1)
    hidden, hidden_bias, output, output_bias = (w.flatten(0, 1) for w in weights[-4:])
    x = torch.baddbmm(hidden_bias[:, None], x, hidden.mT).relu()
    q = torch.baddbmm(output_bias[:, None], x, output.mT).float().unflatten(0, (runs, members))
    return q.masked_fill(~legal[:, None, None], ILLEGAL)


def graphed(function, stream):
    """Its inputs and outputs are tensors that stay in place."""
    if not ON_GPU:
        return function
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):  # It compiles, and cuDNN picks its kernels.
            function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay


class Agents:
    """A row of the replay has a frame, with the action, reward and ending that led to it."""

    def __init__(self, sizes, s):
        runs, envs, self.s = len(sizes), s["num_envs"], s
        self.legal = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
        self.online = [w.requires_grad_() for w in initial_weights(runs, max(sizes))]
        self.target = [w.detach().clone() for w in self.online]
        self.actor = [w.detach()[:, :1].clone() for w in self.online]
        self.adam = torch.optim.Adam(
            self.online, s["learning_rate"], eps=s["adam_epsilon"], fused=True, capturable=ON_GPU
        )
        length = s["replay_size"] // envs
        self.frames = torch.zeros(length, runs, envs, SIDE, SIDE, dtype=torch.uint8)
        self.facts = torch.zeros(length, runs, envs, 4)  # Action, reward, terminated, first.
        self.newest, self.filled = torch.tensor(STACK), torch.tensor(STACK + 1)
        self.best = torch.zeros(runs, envs, dtype=torch.long)
        self.back, self.runs, self.envs = map(torch.arange, (STACK, runs, envs))
        self.loss, self.greedy = torch.compile(self.loss), torch.compile(self.greedy)

    def states(self, times, envs):
        """Of [batch, runs] places. Frames from before an episode's first are zeros."""
        back, runs = self.back, self.runs[:, None]
        window = times[..., None] + back + 1 - STACK, runs, envs[..., None]
        start = (self.facts[..., 3][window] * back).amax(-1, keepdim=True)
        return self.frames[window] * (back >= start)[..., None, None]

    def loss(self, times, envs):
        facts = self.facts[times, self.runs, envs]
        action, reward, terminated, first = facts.permute(2, 1, 0)[:, :, None]
        before, after = self.states(times - 1, envs), self.states(times, envs)
        in_halves = self.s["precision"] == "bfloat16"
        with torch.autocast(DEVICE, torch.bfloat16, in_halves, cache_enabled=False):
            q = q_values(self.online, before, self.legal)
            with torch.no_grad():
                best = q_values(self.online, after, self.legal).argmax(-1, keepdim=True)
                judged = q_values(self.target, after, self.legal).mean(1, keepdim=True)
        value = judged.expand_as(q).gather(-1, best)[..., 0]
        taken = q.gather(-1, action.long()[..., None].expand_as(best))[..., 0]
        td = (reward + self.s["gamma"] * (1 - terminated) * value - taken) ** 2
        own = q.log_softmax(-1)
        peer = own.detach().flip(1)
        kl = (peer.exp() * (peer - own)).sum(-1)
        return ((td + kl) * (1 - first)).mean(-1).sum()

    def update(self):
        shape = self.s["batch_size"], len(self.legal)
        times = STACK + (torch.rand(shape, device=DEVICE) * (self.filled - STACK)).long()
        self.adam.zero_grad()
        self.loss(times, torch.randint(self.s["num_envs"], shape, device=DEVICE)).backward()
        self.adam.step()

    def greedy(self):
        runs, envs = self.best.shape
        seen = self.states(self.newest.expand(envs, runs), self.envs[:, None])
        return q_values(self.actor, seen, self.legal)[:, 0].argmax(-1)

    @torch.no_grad()
    def act(self):
        self.best.copy_(self.greedy())

    @torch.no_grad()
    def begin_round(self, number, filled, copies_target):
        self.filled.fill_(filled)
        torch._foreach_copy_(self.actor, [w[:, number % MEMBERS, None] for w in self.online])
        if copies_target:
            torch._foreach_copy_(self.target, self.online)


def speed(games, settings, seconds):
    """`games` has each run's keywords for ALE."""
    s, envs, rng = settings, settings["num_envs"], np.random.default_rng(0)
    threads = min(envs, len(os.sched_getaffinity(0)))
    pools = [AtariVectorEnv(num_envs=envs, num_threads=threads, **game) for game in games]
    sizes = np.array([pool.single_action_space.n for pool in pools])
    learning = torch.cuda.Stream() if ON_GPU else None
    with torch.device(DEVICE):
        agents = Agents(sizes.tolist(), s)
    act = graphed(agents.act, torch.cuda.Stream() if ON_GPU else None)
    update = graphed(agents.update, learning)
    frames = torch.empty(agents.frames.shape[1:], dtype=torch.uint8, pin_memory=ON_GPU)
    facts = torch.zeros(agents.facts.shape[1:], pin_memory=ON_GPU)
    ended = np.zeros((len(pools), envs), bool)
    for run, pool in enumerate(pools):
        frames.numpy()[run] = pool.reset(seed=run * envs)[0][:, -1]
    agents.frames[STACK], agents.facts[STACK, ..., 3] = frames, 1

    def step(t, updates):
        act()
        explores = rng.random(ended.shape) < s["epsilon_final"]
        at_random = rng.integers(sizes[:, None], size=ended.shape)
        actions = np.where(explores, at_random, agents.best.cpu().numpy())
        for pool, own in zip(pools, actions, strict=True):
            pool.send(own)
        with torch.cuda.stream(learning) if ON_GPU else nullcontext():
            for _ in range(updates):
                update()
        for run, pool in enumerate(pools):
            seen, reward, terminated, truncated, _ = pool.recv()
            frames.numpy()[run] = seen[:, -1]
            facts.numpy()[run] = np.stack([actions[run], reward, terminated, ended[run]], -1)
            ended[run] = terminated | truncated
        agents.frames[t].copy_(frames, non_blocking=True)
        agents.facts[t].copy_(facts, non_blocking=True)
        agents.newest.fill_(t)

    length, rounds = max(1, s["round_steps"] // envs), 0
    for rounds, start in enumerate(range(STACK + 1, len(agents.frames) - length, length)):
        wait()
        if rounds == WARM_ROUNDS:
            started = time.perf_counter()
        if rounds > WARM_ROUNDS and time.perf_counter() - started > seconds:
            break
        agents.begin_round(rounds, start, start * envs % s["target_period"] < length * envs)
        wait()
        for t in range(start, start + length):
            due = [int(x * envs / s["steps_per_update"]) for x in (t, t + 1)]
            step(t, due[1] - due[0])
    assert all(w.isfinite().all() for w in agents.online)
    return (rounds - WARM_ROUNDS) * length * ended.size / (time.perf_counter() - started)


def wait():
    if ON_GPU:
        torch.cuda.synchronize()


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    torch.backends.cudnn.benchmark = True
    # With tf32, its acting is in tf32 too.
    in_tf32 = job["settings"]["precision"] == "tf32"
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = in_tf32
    print(json.dumps(speed(**job)))

"""DQN as a tight PyTorch loop on a GPU. It takes a job as JSON, and prints its steps a second.

It has what a careful author would give it: a native vector environment, the replay on the GPU,
fused Adam, and all seeds in one batch.
"""

import json
import sys
import time
from itertools import pairwise

import ale_py
import gymnasium as gym
import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class NatureCnn(nn.Sequential):
    def __init__(self, actions):
        layers = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
        stack = [part for layer in layers for part in (layer, nn.ReLU())]
        super().__init__(*stack, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU())
        self.append(nn.Linear(512, actions))

    def forward(self, frames):
        return super().forward(frames[0] / 255)[None]


class Mlps(nn.Module):
    """One network for each seed."""

    def __init__(self, seeds, widths):
        super().__init__()
        weights = (torch.randn(seeds, a, b) / a**0.5 for a, b in pairwise(widths))
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(torch.zeros(seeds, 1, width) for width in widths[1:])

    def forward(self, x):
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = torch.baddbmm(bias, x.relu() if index else x, weight)
        return x


def make_envs(name, size):
    if name.startswith("ALE/"):
        return AtariVectorEnv(gym.spec(name).kwargs["game"], size, repeat_action_probability=0.25)
    return gym.make_vec(name, size, "vector_entry_point")


def speed(env, seeds, n_envs, settings):
    s, envs = settings, make_envs(env, seeds * n_envs)
    actions, shape = int(envs.single_action_space.n), envs.single_observation_space.shape

    def network():
        widths = [*shape, *s.get("hidden", ()), actions]
        return (Mlps(seeds, widths) if len(shape) == 1 else NatureCnn(actions)).to(DEVICE)

    def on_device(array):
        return torch.as_tensor(array, device=DEVICE).unflatten(0, (seeds, n_envs))

    online, target = network(), network().requires_grad_(False)
    adam = torch.optim.Adam(online.parameters(), 1e-4, fused=True)
    length, every_seed = s["steps"] // n_envs, torch.arange(seeds, device=DEVICE)[:, None]
    first = on_device(envs.reset(seed=0)[0])
    seen = first.new_empty(length + 1, *first.shape)
    seen[0] = first
    outcomes = torch.empty(length, seeds, n_envs, 3, device=DEVICE)

    def update(filled):
        size = seeds, s["batch_size"]
        t, slot = (torch.randint(n, size, device=DEVICE) for n in (filled, n_envs))
        action, reward, discount = outcomes[t, every_seed, slot].unbind(-1)
        wanted = reward + discount * target(seen[t + 1, every_seed, slot]).amax(-1)
        q = online(seen[t, every_seed, slot]).gather(-1, action.long()[..., None])[..., 0]
        adam.zero_grad()
        nn.functional.mse_loss(q, wanted).backward()
        adam.step()

    rng, updates = np.random.default_rng(0), 0
    for t in range(length):
        if t == length // 4:
            started = time.perf_counter()
        with torch.no_grad():
            best = online(seen[t]).argmax(-1).ravel().cpu().numpy()
        action = np.where(rng.random(len(best)) < 0.1, rng.integers(actions, size=len(best)), best)
        observation, reward, terminated, *_ = envs.step(action)
        seen[t + 1] = on_device(observation)
        outcomes[t] = on_device(np.stack([action, reward, 0.99 * ~terminated], -1).astype("f4"))
        while updates < (t + 1) * n_envs // s["steps_per_update"]:
            update(t + 1)
            updates += 1
            if "tau" in s or updates * s["steps_per_update"] % s["target_period"] == 0:
                with torch.no_grad():
                    pairs = (list(each.parameters()) for each in (target, online))
                    torch._foreach_lerp_(*pairs, s.get("tau", 1.0))
    outcomes.sum().item()  # Waits for the GPU.
    return seeds * n_envs * (length - length // 4) / (time.perf_counter() - started)


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    gym.register_envs(ale_py)
    print(json.dumps(speed(**json.loads(sys.argv[1]))))

"""Small environments with known answers, and helpers to train on them."""

import csv
import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# Enough for a small table of values to settle.
CONVERGE = {
    "steps": 6_000,
    "steps_per_update": 2,
    "warmup_steps": 200,
    "hidden": (32,),
    "batch_size": 64,
    "learning_rate": 0.02,
    "learning_rate_decay": 0.001,
    "tau": 0.2,
    "eval_every": 0,
}
# Enough to pass through every stage of a run.
TINY = {
    "steps": 600,
    "warmup_steps": 100,
    "num_envs": 4,
    "round_steps": 32,
    "hidden": (16,),
    "batch_size": 16,
    "steps_per_update": 4,
    "eval_every": 300,
    "eval_episodes": 2,
    "final_episodes": 2,
}


def train(env, base=TINY, **settings):
    import valuerl

    return valuerl.train(env, **{"progress": False} | base | settings)


@contextmanager
def trainee_for(env, **settings):
    from valuerl.runs.plan import plan_new
    from valuerl.training.trainee import Trainee
    from valuerl.training.trainer import Trainer

    plan = plan_new(env, TINY | settings)
    with ExitStack() as stack:
        trainer = Trainer(plan.learner, plan.source, 1, stack)
        yield Trainee(trainer, 0, plan.algorithm, plan.source, stack)


def one_round(one):
    from valuerl.training import trainee

    trainee.collect([one])
    episodes = one.count()
    trainee.learn([one])
    one.settle()
    return episodes


def transitions(ring, replay, slots, n_step=1):
    from valuerl.replay.windows import Window

    return Window.of(ring, replay, slots, n_step).transitions(None)


def blank_model(spaces, family="dqn", **parts):
    from valuerl.agents.catalog import built_in

    kind = built_in(family).learns
    architecture = kind.architecture_class()(family=family, spaces=spaces, **parts)
    return kind.create(architecture, np.random.default_rng(0))


def log(run, name):
    with Path(run, f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def outcome(run):
    """All of a run that must repeat bit for bit."""
    from valuerl.storage.files import read_arrays

    names = ("policy.safetensors", "training.csv", "episodes.csv", "evaluations.csv", "final.csv")
    state, _ = read_arrays(Path(run, "checkpoint/state.safetensors"))
    weights = {name: x.tobytes() for name, x in state.items() if name.startswith("agent.")}
    return {name: Path(run, name).read_bytes() for name in names} | weights


class Table(gym.Env):
    """`moves[state][action]` is (reward, next state or None). None for a move makes it illegal."""

    def __init__(self, moves, limit=10**9, noise=0.0, starts=None):
        self.moves, self.limit, self.noise = moves, limit, noise
        self.starts = starts or range(len(moves))
        self.masked = any(move is None for row in moves for move in row)
        self.observation_space = spaces.Discrete(len(moves))
        self.action_space = spaces.Discrete(len(moves[0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = int(self.np_random.choice(self.starts)), 0
        return self.state, self.info(self.state)

    def step(self, action):
        reward, following = self.moves[self.state][action]
        self.state, self.time = self.state if following is None else following, self.time + 1
        reward += self.noise and self.np_random.normal(0, self.noise)
        return self.state, reward, following is None, self.time >= self.limit, self.info(self.state)

    def info(self, state):
        legal = np.array([move is not None for move in self.moves[state]], np.int8)
        return {"action_mask": legal} if self.masked else {}


# Loops, an ending, and an illegal action.
MOVES = [
    [(0.0, 1), (0.3, 0), (1.0, None)],
    [(0.0, 2), (-0.5, 0), None],
    [(1.0, 2), (0.5, 1), (-1.0, None)],
]


def value_iteration(moves, gamma, alpha=None):
    q = np.array([[-np.inf if move is None else 0.0 for move in row] for row in moves])
    for _ in range(1000):
        v = q.max(1) if alpha is None else alpha * np.logaddexp.reduce(q / alpha, 1)
        for s, a in zip(*np.nonzero(np.isfinite(q)), strict=True):
            reward, following = moves[s][a]
            q[s, a] = reward + (0 if following is None else gamma * v[following])
    return q


class Bandit(gym.Env):
    """One step, paying `pay(action, observation)`."""

    def __init__(self, action_space, pay, observation_space=None):
        self.action_space, self.pay = action_space, pay
        self.observation_space = observation_space or spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation, self.pay(action, self.observation), True, False, {}


class Counter(gym.Env):
    """Observes (its episode's seed, the time). Episodes last 1 to 5 steps."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, reuse_array=False):
        self.reuse_array, self.array = reuse_array, np.zeros(2, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.array[:], self.length = (seed % 2**24, 0), self.np_random.integers(1, 6)
        return self.observe(), {}

    def step(self, action):
        self.array[1] += 1
        ended = self.array[1] == self.length
        return self.observe(), 1.0, ended and action == 0, ended and action == 1, {}

    def observe(self):
        return self.array if self.reuse_array else self.array.copy()


class Beacon(gym.Env):
    """An image shows which half is lit, and a flag says whether to name it or the other one."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (6, 6, 1), np.uint8), extra=spaces.Tuple([spaces.MultiBinary(1)])
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.flip = self.np_random.integers(2, size=2)
        camera = np.zeros((6, 6, 1), np.uint8)
        camera[:, 3 * self.side : 3 * self.side + 3] = 255
        self.observation = {"camera": camera, "extra": (np.array([self.flip], np.int8),)}
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action == self.side ^ self.flip), True, False, {}


def _send(name):
    return lambda answer: os.kill(os.getpid(), getattr(signal, name)) or answer


FAULTS = {
    "nan-observation": lambda answer: (answer[0] * np.nan, *answer[1:]),
    "inf-reward": lambda answer: (answer[0], np.inf, *answer[2:]),
    "raise": lambda answer: 1 / 0,
    "wrong-shape": lambda answer: (answer[0][:3], *answer[1:]),
    **{name: _send(name) for name in ("SIGKILL", "SIGTERM", "SIGINT")},
}


class Faulty(gym.Wrapper):
    """CartPole, with the fault that the file `fault` names, after that many steps of one copy."""

    open_copies = 0

    def __init__(self, doomed=False):
        super().__init__(gym.make("CartPole-v1"))
        Faulty.open_copies += 1
        self.steps, self.closed = 0, False
        self.fault, self.at = (
            Path("fault").read_text().split() if Path("fault").exists() else ("", 0)
        )
        if doomed:
            self.fault, self.at = doomed, 5

    def step(self, action):
        self.steps += 1
        answer = self.env.step(action)
        if self.steps != int(self.at):
            return answer
        if Path("fault").exists():
            Path("fault").unlink()
        elif self.fault.startswith("SIG") and self.at != 5:
            return answer
        return FAULTS[self.fault](answer)

    def close(self):
        Faulty.open_copies -= not self.closed
        self.closed = True


class Pushes(gym.ActionWrapper):
    """`Faulty` CartPole, with any number of actions for its two."""

    def __init__(self, actions):
        super().__init__(Faulty())
        self.action_space = spaces.Discrete(actions)

    def action(self, action):
        assert action in self.action_space
        return action % 2


for count in (2, 3, 5):
    gym.register(f"Pushes{count}-v0", lambda count=count: Pushes(count))
gym.register("Beacon-v0", Beacon)
gym.register("Faulty-v0", lambda doomed=False: Faulty(doomed))

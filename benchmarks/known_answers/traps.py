"""Tiny tasks, each built around one way in which a learner can go wrong.

Each step is a yes or a no. With `box=True`, a yes is a Box action above 0.
"""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class YesOrNo(gym.Env):
    def __init__(self, box=False):
        self.action_space = spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time += 1
        reward, over = self.pay(np.sum(action) > 0)
        return self.look(), float(reward), bool(over), False, {}

    def progress(self, act):
        """The policy's exact share of the way from chance to the optimum."""
        return self.judge(lambda readings: np.ravel(act(readings)) > 0)


class Prize(YesOrNo):
    """A no pays 2. A yes pays 100 one time in five, so its median is 0 and its mean 20."""

    observation_space = spaces.Box(-1, 1, (2,))

    def look(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def pay(self, yes):
        return (100 * (self.np_random.random() < 0.2) if yes else 2), True

    def judge(self, says_yes):
        return 2 * says_yes(np.float32(np.mgrid[-1:1:40j, -1:1:40j].reshape(2, -1).T)).mean() - 1


class Sign(YesOrNo):
    """Ten times: is the reading above its origin? One reading in 5,000 can be a `glitch`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, box=False, unit=1.0, bonus=0.0, origin=0.0, spread=1.0, glitch=0.0):
        super().__init__(box)
        self.unit, self.bonus, self.glitch = unit, bonus, glitch
        self.origin, self.spread = origin, spread

    def look(self):
        self.level, luck = self.np_random.uniform((-1, 0), 1)
        wild = self.glitch and luck < 1 / 5000
        return np.array([self.glitch if wild else self.origin + self.spread * self.level])

    def pay(self, yes):
        return self.bonus + self.unit * (yes == (self.level > 0)), self.time == 10

    def judge(self, says_yes):
        levels = np.linspace(-1, 1, 2000)
        return (
            2 * (says_yes(self.origin + self.spread * levels[:, None]) == (levels > 0)).mean() - 1
        )


class Alarm(YesOrNo):
    """The sensor reads 0, but one time in 200 it reads 8, which needs a no, or 10, a yes."""

    observation_space = spaces.Box(0, 10, (1,))

    def look(self):
        self.reading = {0: 8, 1: 10}.get(self.np_random.integers(400), 0)
        return np.float32([self.reading])

    def pay(self, yes):
        return self.reading and (1 if yes == (self.reading == 10) else -1), True

    def judge(self, says_yes):
        return 2 * (says_yes(np.float32([[8], [10]])) == [False, True]).mean() - 1


class Corridor(YesOrNo):
    """Six yeses in a row pay 1. A no pays 0.3 at the start, and costs 1 anywhere else."""

    observation_space = spaces.Box(0, 1, (7,))

    def look(self):
        return np.float32(np.arange(7) == self.time)

    def pay(self, yes):
        if yes:
            return self.time == 6, self.time == 6
        return (0.3 if self.time == 1 else -1), True

    def judge(self, says_yes):
        yes = says_yes(np.eye(7, dtype=np.float32)[:6])
        chance = 0.3 / 2 + 1 / 64 - (1 / 2 - 1 / 64)
        return ((1 if yes.all() else -1 if yes[0] else 0.3) - chance) / (1 - chance)


for task in (Prize, Sign, Alarm, Corridor):
    gym.register(f"{task.__name__}-v0", task)

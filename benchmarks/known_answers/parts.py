"""Tasks whose actions have many parts. Each has a policy, `best`, that is known to be optimal."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Known(gym.Env):
    days = 20

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.state = 0, self.first()
        return self.state, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward, self.day = self.pay(self.state, action), self.day + 1
        self.state = self.following(self.state, action)
        return self.state, float(reward), False, self.day == self.days, {}

    def first(self):
        space = self.observation_space
        return np.float32(self.np_random.uniform(space.low, space.high))

    def following(self, state, action):
        return self.first()

    def worth(self, act, episodes=100):
        total = 0
        for seed in range(episodes):
            observation, over = self.reset(seed=seed)[0], False
            while not over:
                observation, reward, _, over, _ = self.step(act(observation))
                total += reward
        return total / episodes

    def progress(self, act):
        """The policy's share of the way from random actions to the optimum."""
        self.action_space.seed(0)
        chance = self.worth(lambda _: self.action_space.sample())
        return (self.worth(act) - chance) / (self.worth(self.best) - chance)


class Tanks(Known):
    """Each valve moves its tank's level by −2 to 2, and so does chance by −1 to 1.

    A day costs each level's distance from 0, as it stands in the morning.
    """

    def __init__(self, parts=10):
        self.observation_space = spaces.Box(-5, 5, (parts,))
        self.action_space = spaces.MultiDiscrete([5] * parts)

    def first(self):
        return super().first().round()

    def following(self, levels, valves):
        chance = self.np_random.integers(-1, 2, len(levels))
        return np.float32(levels + (valves - 2) + chance).clip(-5, 5)

    def pay(self, levels, valves):
        return -abs(levels).sum()

    def best(self, levels):
        return (2 - levels).clip(0, 4).astype(int)


class Switches(Known):
    """Each machine that is on earns a margin, which follows from five prices. The sum is noisy."""

    observation_space = spaces.Box(-1, 1, (5,))

    def __init__(self, parts=20):
        self.action_space = spaces.MultiBinary(parts)
        self.recipes = np.random.default_rng(0).normal(size=(parts, 5))

    def pay(self, prices, on):
        return on @ self.recipes @ prices + self.np_random.normal()

    def best(self, prices):
        return (self.recipes @ prices > 0).astype(np.int8)


class Market(Known):
    """Sell in one of four markets, at a price. Each has its own cost and its own ceiling.

    Sales fall evenly from the cost to the ceiling, so the best price lies halfway.
    """

    observation_space = spaces.Box(0.5, 1.5, (4,))
    action_space = spaces.Dict(market=spaces.Discrete(4), price=spaces.Box(0, 10, ()))
    costs, ceilings = np.array([0, 2, 4, 6]), np.array([4, 6, 8, 10])

    def pay(self, sizes, action):
        k, price = action["market"], action["price"]
        profit = sizes[k] * (price - self.costs[k]) * max(0, self.ceilings[k] - price)
        return max(-2, profit) + self.np_random.normal(0, 0.5)

    def best(self, sizes):
        k = sizes.argmax()
        return {"market": k, "price": np.array((self.costs + self.ceilings)[k] / 2, np.float32)}


class Lock(Known):
    """Its dials open it only together, as the reading says. Each on 0 alone is safe and pays."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, dials=3):
        self.action_space = spaces.Tuple([spaces.Discrete(3)] * dials)

    def first(self):
        return np.float32([self.np_random.choice([-1, 1])])

    def pay(self, reading, dials):
        return (
            len(dials) + 2
            if dials == self.best(reading)
            else sum(1 if x == 0 else -1 for x in dials)
        )

    def best(self, reading):
        return tuple(2 - i % 2 * int(reading[0] > 0) for i in range(len(self.action_space)))


for task in (Tanks, Switches, Market, Lock):
    gym.register(f"{task.__name__}-v0", task)

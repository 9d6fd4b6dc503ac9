"""Your own masked environment. From this folder: valuerl train knapsack:Knapsack-v0"""

import gymnasium as gym
import numpy as np


class Knapsack(gym.Env):
    """Pack the most value into one bag. An item is legal while it is unpacked and fits."""

    def __init__(self, items=6, capacity=10.0):
        self.items, self.capacity = items, capacity
        self.action_space = gym.spaces.Discrete(items)
        self.observation_space = gym.spaces.Dict(
            weights=gym.spaces.Box(0, capacity, (items,), np.float64),
            values=gym.spaces.Box(0, 1, (items,), np.float64),
            room=gym.spaces.Box(0, capacity, (1,), np.float64),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.weights = self.np_random.uniform(0.1, 0.8, self.items) * self.capacity
        self.values = self.np_random.uniform(0, 1, self.items)
        self.room = self.capacity
        return self._observation(), {}

    def step(self, action):
        assert self.action_masks()[action], "That item is packed, or doesn't fit."
        reward = self.values[action]
        self.room -= self.weights[action]
        self.weights[action] = self.values[action] = 0
        return self._observation(), reward, not self.action_masks().any(), False, {}

    def action_masks(self):
        return (self.weights > 0) & (self.weights <= self.room)

    def _observation(self):
        return {"weights": self.weights, "values": self.values, "room": np.array([self.room])}


gym.register("Knapsack-v0", Knapsack)

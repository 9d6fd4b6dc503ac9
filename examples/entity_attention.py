"""An Equinox encoder that attends over a set of entities. It needs `pip install equinox`.

valuerl train entity_attention:Dispatch-v0 --network entity_attention:Attention --steps 30000
"""

import equinox as eqx
import gymnasium as gym
import jax
import numpy as np


class Attention(eqx.Module):
    """A learned query reads the entities that are present, in whatever order they come."""

    embed: eqx.nn.MLP
    attend: eqx.nn.MultiheadAttention
    query: jax.Array

    def __init__(self, observation_space, key, width=32):
        keys = jax.random.split(key, 3)
        features = observation_space["calls"].shape[1]
        self.embed = eqx.nn.MLP(features, width, width, depth=1, key=keys[0])
        self.attend = eqx.nn.MultiheadAttention(2, width, key=keys[1])
        self.query = jax.random.normal(keys[2], (1, width))

    def __call__(self, observation):
        entities = jax.vmap(self.embed)(observation["calls"])
        return self.attend(self.query, entities, entities, mask=observation["present"][None] > 0)[0]


class Dispatch(gym.Env):
    """Up to 8 calls wait, each with a place and an urgency. Head for the most urgent one."""

    observation_space = gym.spaces.Dict(
        calls=gym.spaces.Box(-1, 1, (8, 3)), present=gym.spaces.MultiBinary(8)
    )
    action_space = gym.spaces.Discrete(4)  # The quadrants.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def step(self, action):
        x, y, _ = self.calls[np.where(self.present, self.calls[:, 2], -2).argmax()]
        return self.draw(), float(action == (x > 0) + 2 * (y > 0)), True, False, {}

    def draw(self):
        self.calls = self.np_random.uniform(-1, 1, (8, 3)).astype(np.float32)
        self.present = self.np_random.permutation(np.arange(8) <= self.np_random.integers(8))
        return {"calls": self.calls, "present": self.present.astype(np.int8)}


gym.register("Dispatch-v0", Dispatch)

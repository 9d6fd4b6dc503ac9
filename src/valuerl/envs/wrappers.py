"""Disturbances, to test how robust a policy is."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from valuerl.envs import answers
from valuerl.errors import UsageError
from valuerl.seeds import Stream, generator
from valuerl.spaces.action_spaces import describe_actions


class StateNoise(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Multiplies components of the observation by 1 + u, with u from U(−scale, scale).

    `indices` count along the flattened observation, and default to all. The simulator's own state
    is untouched.
    """

    def __init__(self, env: gym.Env, scale: float, indices: Sequence[int] | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, scale=scale, indices=indices)
        gym.ObservationWrapper.__init__(self, env)
        space = env.observation_space
        if not isinstance(space, gym.spaces.Box):
            raise UsageError(f"State noise needs Box observations, and these are {space}.")
        if not 0 <= scale < np.inf:
            raise UsageError(f"State noise must be 0 or more, not {scale}.")
        size = space.low.size
        if indices is not None and not all(0 <= index < size for index in indices):
            raise UsageError(f"Noise indices must lie from 0 to {size - 1}, not {list(indices)}.")
        self.scale = scale
        self.indices = np.arange(size) if indices is None else np.unique(indices).astype(int)
        self._dtype = space.low.dtype
        self._bounds = None if self._dtype.kind == "f" else (space.low, space.high)
        if self._bounds is None:
            self.observation_space = gym.spaces.Box(-np.inf, np.inf, space.shape, self._dtype.type)
        self._rng = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._rng = generator(seed, Stream.DISTURBANCE, 0)
        return super().reset(seed=seed, options=options)

    def observation(self, observation: Any) -> np.ndarray:
        noisy = np.array(observation, np.float64)
        noise = self._rng.uniform(-self.scale, self.scale, len(self.indices))
        noisy.flat[self.indices] *= 1 + noise
        if self._bounds is not None:
            noisy = noisy.round().clip(*self._bounds)
        return noisy.astype(self._dtype)


class ActionDisturb(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """With this probability, replaces the action by a uniformly random legal one."""

    def __init__(self, env: gym.Env, probability: float) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, probability=probability)
        gym.Wrapper.__init__(self, env)
        if not 0 <= probability <= 1:
            raise UsageError(f"Action disturbance must lie from 0 to 1, not {probability}.")
        self.probability = probability
        self._actions: Any = describe_actions(env.action_space, masked=True)
        self._space = deepcopy(env.action_space)  # With a generator of its own.
        self._seen: tuple[Any, answers.Info] = None, {}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self._space.seed(int(generator(seed, Stream.DISTURBANCE, 1).integers(2**31)))
        self._seen = self.env.reset(seed=seed, options=options)
        return self._seen

    def step(self, action: Any) -> Any:
        if self._space.np_random.random() < self.probability:
            action = self._random_action()
        answer = answers.step(self.env, action)
        self._seen = answer[0], answer[4]
        return answer

    def _random_action(self) -> Any:
        observation, info = self._seen
        mask = answers.any_mask(self.env, observation, info or {}) if self._actions.masked else None
        if mask is None:
            return self._space.sample()
        return self._actions.sample(self._space.np_random, mask)

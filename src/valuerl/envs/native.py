"""Simulators that step a whole batch in native code: ALE and EnvPool."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from valuerl.envs.pool import EpisodeSeeds, Trace
from valuerl.spaces.described import Spaces

# From a seed for each slot to a vector environment that resets on the next step, and its first
# observations.
Start = Callable[[list[int]], tuple[Any, Any]]


class NativePool:
    """These simulators are seeded once, and can't be brought back to the middle of an episode."""

    def __init__(self, start: Start, size: int, spaces: Spaces) -> None:
        self.now = spaces.blank_step(size)
        self._start, self._size, self._spaces = start, size, spaces
        self._envs: Any = None

    def begin(self, seeds: EpisodeSeeds) -> None:
        self.close()
        self._seeds = seeds

    def step(self, actions: np.ndarray) -> None:
        now = self.now
        if self._envs is None:
            seeds = [self._seeds.of(slot, 0) for slot in range(self._size)]
            self._envs, observation = self._start(seeds)
            now.first[:], now.reward[:], now.terminated[:], now.truncated[:] = True, 0, False, False
        else:
            now.first[:] = now.terminated | now.truncated
            observation, now.reward[:], now.terminated[:], now.truncated[:], _ = self._envs.step(
                actions
            )
        for leaf, buffer in zip(self._spaces.leaves, now.observation, strict=True):
            buffer[:] = leaf.read(observation, may_be_batch=True)
        if (mask := self._spaces.observed_mask(now.observation)) is not None:
            now.mask[:] = self._spaces.final_mask(mask, now.terminated, now.truncated)  # type: ignore[index]

    def traces(self) -> list[Trace]:
        return [Trace(0, 0, 0, None)] * self._size

    def restore(self, traces: list[Trace], position: int) -> list[bool]:
        self.begin(replace(self._seeds, position=position))
        return [False] * self._size

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()
        self._envs = None


class SingleEnv(gym.Env):
    """A native simulator with one slot, as an ordinary environment."""

    def __init__(self, start: Start, observation_space: gym.Space, action_space: gym.Space):
        self.observation_space, self.action_space = observation_space, action_space
        self._start = start
        self._envs: Any = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.close()
        self._envs, observation = self._start([int(self.np_random.integers(2**31))])
        return _only(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self._envs is None:
            raise gym.error.ResetNeeded("Call reset before step.")
        if isinstance(self.action_space, gym.spaces.Discrete) and action not in self.action_space:
            raise ValueError(f"{action!r} is not in {self.action_space}.")  # ALE would hang.
        actions = np.asarray(action, self.action_space.dtype)[None]
        observation, reward, terminated, truncated, info = self._envs.step(actions)
        lives = {"lives": int(info["lives"][0])} if "lives" in info else {}
        return _only(observation), float(reward[0]), bool(terminated[0]), bool(truncated[0]), lives

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()
        self._envs = None


def _only(batch: Any) -> Any:
    return (
        {key: _only(x) for key, x in batch.items()} if isinstance(batch, dict) else batch[0].copy()
    )

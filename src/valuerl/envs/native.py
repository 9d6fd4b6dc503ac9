"""Simulators that step a whole batch in native code: ALE and EnvPool."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from valuerl.envs.pool import EpisodeSeeds, Trace
from valuerl.envs.serial import SerialPool
from valuerl.spaces.described import Spaces

# From a seed for each slot to a vector environment that resets on the next step, and its first
# observations.
Start = Callable[[list[int]], tuple[Any, Any]]


class _Simulator:
    """A vector environment whose step can begin in its own threads before it is waited for."""

    def __init__(self, envs: Any) -> None:
        self.envs, self._is_stepping = envs, False

    def send(self, actions: np.ndarray) -> None:
        if not self._is_stepping:
            self.envs.send(actions)
            self._is_stepping = True

    def step(self, actions: np.ndarray) -> Any:
        self.send(actions)
        self._is_stepping = False
        return self.envs.recv()

    def settle(self) -> None:
        """Drop a step that nobody waited for."""
        if self._is_stepping:
            self._is_stepping = False
            self.envs.recv()

    def close(self) -> None:
        self.settle()
        self.envs.close()


class NativePool:
    """These simulators are seeded once, and can't be brought back to the middle of an episode."""

    def __init__(self, start: Start, size: int, spaces: Spaces) -> None:
        self.now = spaces.blank_step(size)
        self._start, self._size, self._spaces = start, size, spaces
        self._simulator: _Simulator | None = None

    def begin(self, seeds: EpisodeSeeds) -> None:
        self.close()
        self._seeds = seeds

    def send(self, actions: np.ndarray) -> None:
        """A head start for the next `step`, which must have the same actions."""
        if self._simulator:
            self._simulator.send(actions)

    def step(self, actions: np.ndarray) -> None:
        now = self.now
        if self._simulator is None:
            envs, observation = self._start([self._seeds.of(slot, 0) for slot in range(self._size)])
            self._simulator = _Simulator(envs)
            now.first[:], now.reward[:], now.terminated[:], now.truncated[:] = True, 0, False, False
        else:
            now.first[:] = now.terminated | now.truncated
            answer = self._simulator.step(actions)
            observation, now.reward[:], now.terminated[:], now.truncated[:], _ = answer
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
        if self._simulator:
            self._simulator.close()
        self._simulator = None


class SingleEnv(gym.Env):
    """A native simulator with one slot, as an ordinary environment.

    Unless it `reseeds`, each episode has a new one. Making one keeps all other threads waiting.
    """

    def __init__(
        self,
        start: Start,
        observation_space: gym.Space,
        action_space: gym.Space,
        reseeds: bool = False,
    ):
        self.observation_space, self.action_space = observation_space, action_space
        self._start, self._reseeds = start, reseeds
        self._simulator: _Simulator | None = None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        seeds = [int(self.np_random.integers(2**31))]
        if self._simulator and self._reseeds:
            self._simulator.settle()
            observation, _ = self._simulator.envs.reset(seed=np.array(seeds))
        else:
            self.close()
            envs, observation = self._start(seeds)
            self._simulator = _Simulator(envs)
        return _only(observation), {}

    def send(self, action: Any) -> None:
        """A head start for the next `step`, which must have the same action."""
        self._begun().send(self._as_batch(action))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        answer = self._begun().step(self._as_batch(action))
        observation, reward, terminated, truncated, info = answer
        lives = {"lives": int(info["lives"][0])} if "lives" in info else {}
        return _only(observation), float(reward[0]), bool(terminated[0]), bool(truncated[0]), lives

    def close(self) -> None:
        if self._simulator:
            self._simulator.close()
        self._simulator = None

    def _begun(self) -> _Simulator:
        if self._simulator is None:
            raise gym.error.ResetNeeded("Call reset before step.")
        return self._simulator

    def _as_batch(self, action: Any) -> np.ndarray:
        if isinstance(self.action_space, gym.spaces.Discrete) and action not in self.action_space:
            raise ValueError(f"{action!r} is not in {self.action_space}.")  # ALE would hang.
        return np.asarray(action, self.action_space.dtype)[None]


class EpisodePool(SerialPool):
    """For evaluation: each episode has its own seed, and their simulators step at once."""

    def step(self, actions: np.ndarray, active: Sequence[int] | None = None) -> None:
        slots = range(len(actions)) if active is None else active
        for i, action in zip(slots, self._spaces.actions.unbatch(actions), strict=True):
            # A wrapper around it may change the action.
            if isinstance(env := self._envs[i], SingleEnv) and not self._ended[i]:
                env.send(action)
        super().step(actions, active)


def _only(batch: Any) -> Any:
    return (
        {key: _only(x) for key, x in batch.items()} if isinstance(batch, dict) else batch[0].copy()
    )

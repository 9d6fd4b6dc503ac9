"""Gymnasium environments, stepped one after another."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

from valuerl.envs import answers
from valuerl.envs.pool import EpisodeSeeds, Trace
from valuerl.errors import RunError, UsageError
from valuerl.spaces.described import MASK_KEY, Spaces
from valuerl.spaces.numbers import Misfit

LONGEST_TRACE = 50_000  # A longer episode is not replayed on resume, so that memory stays flat.


def check_distinct(envs: Sequence[gym.Env]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise UsageError("The environment function must make a new one on each call.")


class SerialPool:
    """Gymnasium environments in this process, written straight into one set of arrays."""

    def __init__(self, make: Callable[[], gym.Env], slots: range, spaces: Spaces) -> None:
        self._slots, self._spaces = slots, spaces
        with ExitStack() as stack:
            self._envs = [stack.enter_context(make()) for _ in slots]
            check_distinct(self._envs)
            self._closing = stack.pop_all()
        self.now = spaces.blank_step(len(slots))
        self._buffers = list(zip(spaces.leaves, self.now.observation, strict=True))

    def begin(self, seeds: EpisodeSeeds) -> None:
        self._seeds = seeds
        self._turns = [0 for _ in self._envs]
        self._ended = [True for _ in self._envs]
        self._taken: list[list[Any]] = [[] for _ in self._envs]
        self._start_digests = [0 for _ in self._envs]

    def step(self, actions: np.ndarray, active: Sequence[int] | None = None) -> None:
        """`actions` has one action for each of the `active` slots, or for all."""
        self.now.first[:] = self._ended
        slots = range(len(actions)) if active is None else active
        for i, action, row in zip(slots, *self._unbatched(actions), strict=True):
            try:
                if self._ended[i]:
                    self._reset(i)
                else:
                    self._step(i, action, row)
            except Misfit as misfit:
                method = "reset" if self.now.first[i] else "step"
                raise RunError(
                    f"An answer of the environment's {method} doesn't fit its space: {misfit}."
                ) from None

    def cut(self, slots: Sequence[int]) -> None:
        """End these slots' episodes."""
        for i in slots:
            self._ended[i] = True

    def traces(self) -> list[Trace]:
        return [
            Trace(
                self._turns[i],
                self._start_digests[i],
                self._digest(i),
                np.array(taken) if self._can_replay(i) else None,
            )
            for i, taken in enumerate(self._taken)
        ]

    def restore(self, traces: list[Trace], position: int) -> list[bool]:
        for i, trace in enumerate(traces):
            repeated = trace.actions is not None and self._replay(i, trace, trace.actions)
            self._turns[i], self._ended[i] = trace.turn, not repeated
        return [not ended for ended in self._ended]

    def close(self) -> None:
        self._closing.close()

    def _reset(self, i: int) -> None:
        seed = self._seeds.of(self._slots[i], self._turns[i])
        observation, info = answers.reset(self._envs[i], seed)
        self._turns[i] += 1
        self._ended[i], self._taken[i] = False, []
        self._write(i, observation, 0.0, False, False, info)
        self._start_digests[i] = self._digest(i)

    def _unbatched(self, actions: np.ndarray) -> tuple[list[Any], Any]:
        """For the environments, which may change them, and for the traces."""
        unbatched = self._spaces.actions.unbatch(actions)
        return unbatched, actions if self._spaces.actions.nest else unbatched

    def _step(self, i: int, action: Any, row: Any) -> None:
        if len(self._taken[i]) < LONGEST_TRACE:
            self._taken[i].append(row if type(row) is int else row.copy())
        answer = answers.step(self._envs[i], action)
        self._ended[i] = answer[2] or answer[3]
        self._write(i, *answer)

    def _write(
        self, i: int, observation: Any, reward: float, terminated: bool, truncated: bool, info: dict
    ) -> None:
        now = self.now
        for leaf, buffer in self._buffers:
            buffer[i] = leaf.read(observation)
        now.reward[i], now.terminated[i], now.truncated[i] = reward, terminated, truncated
        if now.tracked is not None:
            now.tracked[i] = 0 if now.first[i] else answers.tracked(info, self._spaces.tracked)
        if now.mask is not None:
            mask = None if terminated else answers.any_mask(self._envs[i], observation, info)
            self._write_mask(i, now.mask, mask)
        elif info.get(MASK_KEY) is not None and self._spaces.choices:
            raise RunError("The environment gave an action mask in a step, and none at its reset.")

    def _write_mask(self, i: int, masks: np.ndarray, mask: Any) -> None:
        if mask is None and not self._ended[i]:
            raise RunError("The environment gave an action mask at its reset, and none later.")
        now, row = self.now, slice(i, i + 1)
        masks[i] = True if mask is None else self._spaces.choices.flat_mask(mask)
        if self._ended[i]:
            masks[row] = self._spaces.final_mask(
                masks[row], now.terminated[row], now.truncated[row]
            )

    def _digest(self, i: int) -> int:
        return zlib.crc32(b"".join(buffer[i].tobytes() for _, buffer in self._buffers))

    def _can_replay(self, i: int) -> bool:
        spec = self._envs[i].spec
        repeats = spec is None or not spec.nondeterministic
        return repeats and not self._ended[i] and len(self._taken[i]) < LONGEST_TRACE

    def _replay(self, i: int, trace: Trace, actions: np.ndarray) -> bool:
        self._turns[i] = trace.turn - 1
        self._reset(i)
        if self._start_digests[i] != trace.start_digest:
            return False  # Before any action reaches what may be a live system.
        for action, row in (
            zip(*self._unbatched(actions.copy()), strict=True) if len(actions) else ()
        ):
            self._step(i, action, row)
            if self._ended[i]:
                return False
        return self._digest(i) == trace.digest

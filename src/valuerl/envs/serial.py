"""Gymnasium environments, stepped one after another."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np

from valuerl.envs.pool import EpisodeSeeds, Trace
from valuerl.errors import RunError, UsageError
from valuerl.spaces.described import Spaces

LONGEST_TRACE = 50_000  # A longer episode is not replayed on resume, so that memory stays flat.


def mask_reader(env: gym.Env) -> Callable[[dict[str, Any]], Any]:
    """A function from a step's info to its action mask, or to None."""
    if not env.has_wrapper_attr("action_masks"):
        return lambda info: info.get("action_mask")
    method = env.get_wrapper_attr("action_masks")
    return lambda info: info["action_mask"] if "action_mask" in info else method()


class SerialPool:
    """Gymnasium environments in this process, written straight into one set of arrays."""

    def __init__(self, make: Callable[[], gym.Env], slots: range, spaces: Spaces) -> None:
        self._slots, self._spaces = slots, spaces
        with ExitStack() as stack:
            self._envs = [stack.enter_context(make()) for _ in slots]
            if len({id(env.unwrapped) for env in self._envs}) < len(slots):
                raise UsageError("The environment function must make a new one on each call.")
            self._masks = [mask_reader(env) for env in self._envs]
            self._closing = stack.pop_all()
        self.now = spaces.blank_step(len(slots))
        self._buffers = list(zip(spaces.leaves, self.now.observation, strict=True))
        self._whole_leaves = [leaf for leaf in spaces.leaves if leaf.stored_dtype.kind != "f"]

    def begin(self, seeds: EpisodeSeeds) -> None:
        self._seeds = seeds
        self._turns = [0 for _ in self._envs]
        self._ended = [True for _ in self._envs]
        self._taken: list[list[Any]] = [[] for _ in self._envs]
        self._start_digests = [0 for _ in self._envs]

    def step(self, actions: np.ndarray, active: Sequence[int] | None = None) -> None:
        """`actions` has one action for each of the `active` slots, or for all."""
        self.now.first[:] = self._ended
        unbatched = self._spaces.actions.unbatch(actions)
        for i, action in zip(
            range(len(actions)) if active is None else active, unbatched, strict=True
        ):
            if self._ended[i]:
                self._reset(i)
            else:
                self._step(i, action)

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
        observation, info = self._envs[i].reset(seed=seed)
        self._turns[i] += 1
        self._ended[i], self._taken[i] = False, []
        self._write(i, observation, 0.0, False, False, info)
        self._start_digests[i] = self._digest(i)

    def _step(self, i: int, action: Any) -> None:
        if len(self._taken[i]) < LONGEST_TRACE:
            self._taken[i].append(action if type(action) is int else action.copy())
        answer = self._envs[i].step(action)
        if len(answer) != 5:
            raise UsageError(
                "The environment's step must return five values, as in Gymnasium: "
                "(observation, reward, terminated, truncated, info)."
            )
        self._ended[i] = bool(answer[2] or answer[3])
        self._write(i, *answer)

    def _write(
        self, i: int, observation: Any, reward: Any, terminated: Any, truncated: Any, info: dict
    ) -> None:
        now = self.now
        try:
            for leaf, buffer in self._buffers:
                buffer[i] = leaf.pick(observation) if leaf.path else observation
            for leaf in self._whole_leaves:
                if type(value := leaf.pick(observation)) is not int and not leaf.holds(value):
                    raise ValueError(f"{leaf.name} holds values that are not {leaf.dtype}")
            now.reward[i], now.terminated[i], now.truncated[i] = reward, terminated, truncated
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise RunError(
                "The environment's observation doesn't fit its space, or its reward is not one "
                f"number: {error!r}"
            ) from None
        if now.mask is not None:
            self._write_mask(i, now.mask, None if terminated else self._masks[i](info))
        elif "action_mask" in info and self._spaces.actions.kind == "discrete":
            raise RunError("The environment gave an action mask in a step, and none at its reset.")

    def _write_mask(self, i: int, masks: np.ndarray, mask: Any) -> None:
        if mask is None and not self._ended[i]:
            raise RunError("The environment gave an action mask at its reset, and none later.")
        actions: Any = self._spaces.actions
        masks[i] = True if mask is None else actions.flat_mask(mask)
        if self._ended[i] and not actions.legal(masks[i][None]).any():
            masks[i] = True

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
        for action in self._spaces.actions.unbatch(actions.copy()):
            self._step(i, action)
            if self._ended[i]:
                return False
        return self._digest(i) == trace.digest

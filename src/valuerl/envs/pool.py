"""What training asks of environments that step side by side."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from valuerl.seeds import Stream, episode_seed
from valuerl.spaces.described import Step


@dataclass(frozen=True)
class EpisodeSeeds:
    """Episode k of a stream has its own seed, and runs in slot k % slots."""

    seed: int
    stream: Stream
    position: int
    slots: int

    def of(self, slot: int, turn: int) -> int:
        return episode_seed(self.seed, self.stream, self.position, turn * self.slots + slot)


class Trace(NamedTuple):
    """How to bring an environment back to the middle of its episode."""

    turn: int  # Episodes that the slot has begun.
    start_digest: int
    digest: int
    actions: np.ndarray | None  # None if there is nothing to replay.


class Pool(Protocol):
    """A slot whose episode has ended spends its next step on a reset, and ignores that action.

    So does every slot after `begin`. The arrays in `now` are overwritten by each step.
    """

    now: Step

    def begin(self, seeds: EpisodeSeeds) -> None: ...

    def step(self, actions: np.ndarray) -> None: ...

    def traces(self) -> list[Trace]: ...

    def restore(self, traces: list[Trace], position: int) -> list[bool]:
        """Replay the traces. Returns which slots are now in the middle of their episode."""

    def close(self) -> None: ...

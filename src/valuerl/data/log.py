"""Logged episodes, as one column of the rows that the replay holds."""

from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from valuerl.errors import UsageError
from valuerl.spaces.described import Spaces, Step

MOST_ROWS = 50_000_000


@dataclass(frozen=True)
class Log:
    """Each episode begins with a row that holds only its first observation."""

    spaces: Spaces
    action: Shaped[np.ndarray, "rows ..."]  # The one that led to the step.
    steps: Step

    def __len__(self) -> int:
        return len(self.action)

    @cached_property
    def starts(self) -> Int[np.ndarray, " episodes"]:
        return np.flatnonzero(self.steps.first)

    @cached_property
    def lengths(self) -> Int[np.ndarray, " episodes"]:
        return np.diff(self.starts, append=len(self)) - 1

    @property
    def transitions(self) -> int:
        return len(self) - len(self.starts)

    @property
    def terminated(self) -> Bool[np.ndarray, " episodes"]:
        return self.steps.terminated[self.starts + self.lengths]

    @property
    def returns(self) -> Float[np.ndarray, " episodes"]:
        return np.add.reduceat(self.steps.reward, self.starts, dtype=np.float64)

    @cached_property
    def digest(self) -> str:
        digest = sha256(repr(self.spaces.terms).encode())
        for array in (self.action, *self.steps.arrays()):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]

    def spans(self, starts: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"]) -> "Log":
        """The log of so many steps from each of these rows on, each as an episode."""
        places = np.cumsum(lengths + 1) - (lengths + 1)
        rows = np.repeat(starts - places, lengths + 1)
        rows += np.arange(len(rows))
        steps = self.steps.rows(rows)
        steps.first[places], steps.reward[places] = True, 0
        return replace(self, action=self.action[rows], steps=steps)

    def pieces(self, longest: int) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
        """The starts and lengths of the episodes, once long ones are cut up."""
        counts = -(-self.lengths // longest)
        before = (np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)) * longest
        left = np.repeat(self.lengths, counts) - before
        return np.repeat(self.starts, counts) + before, np.minimum(left, longest)


def check_size(rows: int, name: str) -> None:
    if rows > MOST_ROWS:
        raise UsageError(
            f"{name} has more than {MOST_ROWS:,} rows, which is the limit. Give a part of it."
        )

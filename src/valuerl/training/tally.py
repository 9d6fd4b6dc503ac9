"""Running totals of what training has seen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from valuerl.training.collection import Trajectory


class Episode(NamedTuple):
    step: int
    score: float
    clipped_score: float
    length: int
    greedy_share: float
    tracked: tuple[float, ...] = ()


@dataclass
class Totals:
    """Sums since the last row of the training log."""

    steps: int = 0
    entropy: float = 0.0
    greedy: float = 0.0
    episodes: int = 0
    score: float = 0.0
    clipped_score: float = 0.0
    updates: int = 0
    loss: float = 0.0
    q: float = 0.0
    figures: dict[str, float] = field(default_factory=dict)  # The algorithm's own.
    tracked: list[float] = field(default_factory=list)

    def means(
        self, has_greedy: bool, alpha: float, figures: Sequence[str], tracked: Sequence[str] = ()
    ) -> dict[str, float]:
        """By their columns in the log. NaN where nothing was counted."""
        sums = {
            "return": (self.score, self.episodes),
            "clipped_return": (self.clipped_score, self.episodes),
            "loss": (self.loss, self.updates),
            "mean_q": (self.q, self.updates),
            "entropy": (self.entropy, self.steps),
            "greedy_share": (self.greedy, self.steps if has_greedy else 0),
            "alpha": (alpha, 1),
            **{name: (self.figures.get(name, 0.0), self.updates) for name in figures},
            **{name: (x, self.episodes) for name, x in zip_longest(tracked, self.tracked)},
        }
        return {name: total / count if count else math.nan for name, (total, count) in sums.items()}


def tally(trajectory: Trajectory, running: np.ndarray, totals: Totals, steps: int) -> list[Episode]:
    """Count a round, and return the episodes that ended in it.

    `running` has for each environment the return, clipped return, length and greedy actions so
    far, and then the tracked figures.
    """
    record = trajectory.steps
    real = ~record.first
    gains = np.stack([record.reward, record.reward.clip(-1, 1), real, trajectory.greedy & real], -1)
    if record.tracked is not None:
        gains = np.concatenate([gains, record.tracked], -1)
    running[record.first[0]] = 0  # Also forgets an episode that a resume or short_start has cut.
    sums = running + gains.cumsum(0, dtype=np.float64)
    counted = np.zeros_like(running)
    clock = steps + real.cumsum().reshape(real.shape)
    episodes = []
    for t, env in zip(*np.nonzero(record.terminated | record.truncated), strict=True):
        score, clipped, length, greedy, *tracked = (sums[t, env] - counted[env]).tolist()
        counted[env] = sums[t, env]
        usual = int(clock[t, env]), score, clipped, int(length), greedy / length
        episodes.append(Episode(*usual, tuple(tracked)))
        totals.tracked = [a + b for a, b in zip_longest(totals.tracked, tracked, fillvalue=0.0)]
    running[:] = sums[-1] - counted

    totals.steps += int(real.sum())
    totals.entropy += float(trajectory.entropy[real].sum())
    totals.greedy += float(gains[..., 3].sum())
    totals.episodes += len(episodes)
    totals.score += sum(episode.score for episode in episodes)
    totals.clipped_score += sum(episode.clipped_score for episode in episodes)
    return episodes

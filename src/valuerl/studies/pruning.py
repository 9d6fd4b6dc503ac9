"""Successive halving: a trial goes on past a rung only if it is in the best third to get there.

Its bars are set before it starts, so it can stop itself on any machine, and after any resume.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from valuerl.storage.logs import logged_returns

RUNGS = (0.2, 0.4, 0.6)  # As shares of the budget.
KEPT = 1 / 3
FEWEST_RIVALS = 2


def bars_after(earlier: Sequence[Sequence[float]]) -> list[float]:
    """From what earlier trials scored at each rung. The rungs that too few reached have none."""
    rivals = ([one[rung] for one in earlier if len(one) > rung] for rung in range(len(RUNGS)))
    return [float(np.quantile(x, 1 - KEPT)) for x in rivals if len(x) >= FEWEST_RIVALS]


def rung_scores(run: Path, budget: int, bars: Sequence[float]) -> list[float]:
    """The best evaluation so far at each rung, up to the first at which it fell short."""
    scores: list[float] = []
    best = -np.inf
    for step, returns in logged_returns(run).items():
        best = max(best, fmean(returns))
        while len(scores) < len(RUNGS) and RUNGS[len(scores)] * budget <= step < budget:
            scores.append(best)
            if falls_short(scores, bars):
                return scores
    return scores


def falls_short(scores: Sequence[float], bars: Sequence[float]) -> bool:
    return any(score < bar for score, bar in zip(scores, bars, strict=False))

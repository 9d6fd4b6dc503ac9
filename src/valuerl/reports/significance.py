"""Whether a difference between variants is more than the luck of the seeds."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from scipy import special

from valuerl.reports.estimates import Sample

LEVEL = 0.05
FEWEST_SEEDS = 5
FEWEST_POOLED_SEEDS = 3  # In each environment.
MOST_EXACT_SEEDS = 40  # Of both variants together. Beyond it, rank sums are all but normal.


class Outcome(NamedTuple):
    p: float  # Two-sided.
    sign: int  # 1 if the first variant's figures are the higher ones, -1 if the second's.


def difference_test(samples: Sequence[Sample]) -> Outcome | None:
    """The test for one environment or for several. None if the seeds are too few."""
    fewest = min(len(scores) for sample in samples for scores in sample)
    if len(samples) > 1:
        return rank_test(samples) if fewest >= FEWEST_POOLED_SEEDS else None
    if fewest < FEWEST_SEEDS:
        return None
    ranks = rank_test(samples)
    if not any(np.ptp(scores) for scores in samples[0]):
        return ranks
    means = welch_test(*samples[0])
    if means.sign != ranks.sign:
        return Outcome(1.0, means.sign)
    # Welch's test trusts a bell shape, which returns often lack, so the ranks can veto it.
    return means if ranks.p <= LEVEL else Outcome(max(means.p, ranks.p), means.sign)


def welch_test(first: np.ndarray, second: np.ndarray) -> Outcome:
    seeds = np.array([len(first), len(second)])
    variances = np.array([first.var(ddof=1), second.var(ddof=1)]) / seeds
    freedom = variances.sum() ** 2 / (variances**2 / (seeds - 1)).sum()
    t = (first.mean() - second.mean()) / np.sqrt(variances.sum())
    return Outcome(float(2 * special.stdtr(freedom, -abs(t))), int(np.sign(t)))


def rank_test(samples: Sequence[Sample]) -> Outcome:
    """The rank-sum permutation test, with seeds exchanged only within an environment."""
    strata = [(_doubled_ranks(np.concatenate(sample)), len(sample[0])) for sample in samples]
    observed = sum(ranks[:n].sum() for ranks, n in strata)
    expected = sum(n * (len(ranks) + 1) for ranks, n in strata)
    if observed == expected:
        return Outcome(1.0, 0)
    distance = abs(observed - expected)
    if max(len(ranks) for ranks, _ in strata) <= MOST_EXACT_SEEDS:
        chances = reduce(np.convolve, [_sum_chances(tuple(sorted(r)), n) for r, n in strata])
        p = chances[np.abs(np.arange(len(chances)) - expected) >= distance].sum()
    else:
        variance = sum(n * (len(r) - n) / len(r) * r.var(ddof=1) for r, n in strata)
        p = 2 * special.ndtr(-(distance - 1) / np.sqrt(variance))
    return Outcome(min(float(p), 1.0), int(np.sign(observed - expected)))


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Adjusted so that the chance of any false claim among them all stays within the level."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)]


def _doubled_ranks(scores: np.ndarray) -> np.ndarray:
    """Ties share their mean rank, which is whole once doubled."""
    ordered = np.sort(scores)
    return ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right") + 1


@lru_cache(maxsize=1024)
def _sum_chances(ranks: tuple[int, ...], drawn: int) -> np.ndarray:
    """The chance of each sum of `drawn` of these sorted ranks."""
    ways = np.zeros((drawn + 1, sum(ranks[-drawn:]) + 1))
    ways[0, 0] = 1
    for rank in ranks:
        ways[1:, rank:] = ways[1:, rank:] + ways[:-1, :-rank]
    return ways[drawn] / ways[drawn].sum()

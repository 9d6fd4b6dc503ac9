"""Whether a difference between variants is more than the luck of the seeds."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from valuerl.reports.estimates import Sample

LEVEL = 0.05
FEWEST_SEEDS = 5
FEWEST_POOLED_SEEDS = 3  # In each environment.
MOST_EXACT_SEEDS = 40  # Of both variants together. Beyond it, rank sums are all but normal.
Scores = Float[np.ndarray, "*studies seeds"]
PerStudy = Float[np.ndarray, "*studies"]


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
    means, ranks = mean_test(*samples[0]), rank_test(samples)
    if means.sign != ranks.sign:
        return Outcome(1.0, means.sign)
    # One wild seed can move a mean, so the ranks have a veto.
    return means if ranks.p <= LEVEL else Outcome(max(means.p, ranks.p), means.sign)


def mean_test(first: Scores, second: Scores) -> Outcome:
    """The larger p of Welch's test and of the score test.

    Welch's is too sure of two variants whose seeds fell into different clusters by luck. The score
    test takes the variance of all seeds together, which then holds the gap between the clusters.
    """
    gap, seeds = first.mean() - second.mean(), len(first) + len(second)
    if not gap:
        return Outcome(1.0, 0)
    error, freedom, within = _spreads(first, second)
    welch = 2 * special.stdtr(freedom, -abs(gap) / error) if error else 0.0
    score = 2 * special.ndtr(-abs(gap) * np.sqrt((seeds - 1) / (within + gap**2)))
    return Outcome(float(max(welch, score)), int(np.sign(gap)))


def difference(first: Scores, second: Scores, level: float) -> tuple[PerStudy, PerStudy, PerStudy]:
    """Of the means, with the least and the greatest shift that `mean_test` lets pass."""
    gap = first.mean(axis=-1) - second.mean(axis=-1)
    seeds, z = first.shape[-1] + second.shape[-1], special.ndtri(1 - level / 2)
    if level <= least_p(seeds):
        return gap, gap - np.inf, gap + np.inf
    error, freedom, within = _spreads(first, second)
    welch = special.stdtrit(freedom, 1 - level / 2) * error
    reach = np.maximum(welch, z * np.sqrt(within / (seeds - 1 - z**2)))
    return gap, gap - reach, gap + reach


def least_p(seeds: int) -> float:
    """What `mean_test` gives two variants with this many seeds in all, however far apart."""
    return float(2 * special.ndtr(-np.sqrt(seeds - 1)))


def _spreads(first: Scores, second: Scores) -> tuple[PerStudy, PerStudy, PerStudy]:
    """Welch's standard error and degrees of freedom, and (1/n + 1/m) × the squares within both."""
    n, m = first.shape[-1], second.shape[-1]
    a, b = first.var(axis=-1, ddof=1), second.var(axis=-1, ddof=1)
    variance = a / n + b / m
    share = a / n / np.where(variance > 0, variance, 1)
    freedom = 1 / (share**2 / (n - 1) + (1 - share) ** 2 / (m - 1))
    return np.sqrt(variance), freedom, (1 / n + 1 / m) * ((n - 1) * a + (m - 1) * b)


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

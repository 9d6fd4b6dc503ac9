"""Estimates over seeds, with 95% intervals. A stratum is one environment's scores."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from valuerl.figures import Estimate, margin

Sample = tuple[np.ndarray, np.ndarray]  # Two variants' scores in one environment.
IQM_RESAMPLES = 10_000
Z = 1.959964  # Of a 95% interval.


def deviation(scores: Sequence[float] | np.ndarray) -> float:
    """The standard deviation. Scores that differ only by rounding have none."""
    if not len(scores):
        return np.nan
    spread = float(np.std(scores))
    return 0.0 if spread < 1e-12 * np.abs(scores).max() else spread


def mean_band(by_seed: pd.DataFrame) -> pd.DataFrame:
    """`mean` for each row, over the seeds that have a figure there.

    Two seeds give the span between them, since their interval is 13 times as wide.
    """
    centre, spread, seeds = by_seed.mean(axis=1), by_seed.std(axis=1), by_seed.count(axis=1)
    reach = np.where(seeds == 2, spread / np.sqrt(2), margin(spread, seeds))
    return pd.DataFrame({"value": centre, "low": centre - reach, "high": centre + reach})


def iqm(strata: Sequence[np.ndarray]) -> Estimate:
    """The interquartile mean, with Student's interval on a bootstrap's standard error.

    The bootstrap draws seeds anew within each stratum. Its percentiles are too narrow with few.
    """
    scores, seeds = np.concatenate(strata), min(map(len, strata))
    if not len(scores):
        return Estimate()
    value = float(_middle_half_mean(scores))
    if seeds < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(s, (IQM_RESAMPLES, len(s))) for s in strata])
    error = deviation(_middle_half_mean(resampled)) * np.sqrt(seeds / (seeds - 1))
    reach = float(special.stdtrit(len(scores) - len(strata), 0.975) * error)
    return Estimate(value, value - reach, value + reach)


def probability_of_improvement(samples: Sequence[Sample]) -> Estimate:
    """The chance that a seed of the first variant beats one of the second. A tie counts half.

    Wilson's interval keeps its width when every seed wins. It is that of as many coin tosses as
    have the rank sum's variance.
    """
    wins = [(np.sign(first[:, None] - second) + 1) / 2 for first, second in samples]
    value = float(np.mean([table.mean() for table in wins]))
    if min(min(table.shape) for table in wins) < 2:
        return Estimate(value)
    tosses = len(wins) ** 2 / sum((sum(x.shape) + 1) / (3 * x.size) for x in wins)
    pull = Z**2 / tosses
    centre, reach = value + pull / 2, np.sqrt(pull * value * (1 - value) + pull**2 / 4)
    return Estimate(value, *(float(x / (1 + pull)) for x in (centre - reach, centre + reach)))


def _middle_half_mean(scores: np.ndarray) -> np.ndarray:
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)

"""Estimates over seeds, with 95% intervals. A stratum is one environment's scores."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from valuerl.figures import Estimate, margin

Sample = tuple[np.ndarray, np.ndarray]  # Two variants' scores in one environment.
IQM_RESAMPLES = 10_000
IMPROVEMENT_RESAMPLES = 2_000


def deviation(scores: Sequence[float]) -> float:
    """The standard deviation. Scores that differ only by rounding have none."""
    if not scores:
        return np.nan
    spread = float(np.std(scores))
    return 0.0 if spread < 1e-12 * np.abs(scores).max() else spread


def mean_band(by_seed: pd.DataFrame) -> pd.DataFrame:
    """`mean` for each row, over the seeds that have a figure there."""
    centre, reach = by_seed.mean(axis=1), margin(by_seed.std(axis=1), by_seed.count(axis=1))
    return pd.DataFrame({"value": centre, "low": centre - reach, "high": centre + reach})


def iqm(strata: Sequence[np.ndarray]) -> Estimate:
    """The interquartile mean. The bootstrap draws seeds anew within each stratum."""
    scores = np.concatenate(strata)
    if not len(scores):
        return Estimate()
    value = float(_middle_half_mean(scores))
    if min(map(len, strata)) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(s, (IQM_RESAMPLES, len(s))) for s in strata])
    return Estimate(value, *_percentile_interval(_middle_half_mean(resampled)))


def probability_of_improvement(samples: Sequence[Sample]) -> Estimate:
    """The chance that a seed of the first variant beats one of the second. A tie counts half."""
    wins = [(np.sign(first[:, None] - second) + 1) / 2 for first, second in samples]
    value = float(np.mean([table.mean() for table in wins]))
    if min(min(table.shape) for table in wins) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = []
    for table in wins:
        rows, columns = (
            rng.multinomial(n, np.full(n, 1 / n), IMPROVEMENT_RESAMPLES) / n for n in table.shape
        )
        resampled.append((rows @ table * columns).sum(axis=1))
    return Estimate(value, *_percentile_interval(np.mean(resampled, axis=0)))


def _middle_half_mean(scores: np.ndarray) -> np.ndarray:
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)


def _percentile_interval(resampled: np.ndarray) -> list[float]:
    return np.percentile(resampled, [2.5, 97.5]).tolist()

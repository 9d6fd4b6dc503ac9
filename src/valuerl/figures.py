"""A mean with its interval, and numbers as users read them."""

import math
from decimal import Decimal
from typing import NamedTuple

import numpy as np
from scipy import special  # scipy.stats would add half a second to every start.

MISSING = "–"
FINEST_DECIMAL = 12  # Beyond it lies what rounding leaves of a sum that should be 0.


class Estimate(NamedTuple):
    """NaN stands for what the data can't give, such as an interval from one score."""

    value: float = np.nan
    low: float = np.nan
    high: float = np.nan


def mean(scores: np.ndarray, among: int = 1) -> Estimate:
    """With Student's 95% interval, widened if this mean was picked from `among` many."""
    if len(scores) < 2:
        return Estimate(*scores.tolist())
    centre, reach = scores.mean(), margin(scores.std(ddof=1), len(scores), among)
    return Estimate(float(centre), float(centre - reach), float(centre + reach))


def margin(deviation: np.ndarray | float, count: np.ndarray | int, among: int = 1) -> np.ndarray:
    return special.stdtrit(count - 1, 1 - 0.025 / among) * deviation / np.sqrt(count)


def number(value: float | None) -> str:
    """Three significant digits, or all the whole ones, and never an exponent."""
    if value is None or not math.isfinite(value):
        return MISSING
    rounded = round(value, FINEST_DECIMAL) + 0.0
    text = f"{value:,.0f}" if abs(value) >= 100 else f"{Decimal(f'{rounded:.3g}'):f}"
    return text.replace("-", "−")


def with_interval(estimate: Estimate) -> str:
    value, low, high = map(number, estimate)
    return value if low == MISSING else f"{value} [{low}, {high}]"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def to_its_precision(estimate: Estimate) -> list[str]:
    """The value and its bounds, down to the second digit of the margin, and to 7 digits at most."""
    reach, size = estimate.high - estimate.value, abs(estimate.value)
    if not reach > 1e-7 * size:
        texts = [f"{Decimal(f'{estimate.value:.7g}'):,f}"] * 3
    else:
        texts = [f"{x:z,.{max(0, 1 - math.floor(math.log10(reach)))}f}" for x in estimate]
    return [text.replace("-", "−") for text in texts]

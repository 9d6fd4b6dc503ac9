"""When a study looks at its seeds, and how sure it must be at each look.

These are Jennison and Turnbull's repeated confidence intervals, with Lan and DeMets's spending of
the error.
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import special

from valuerl.reports.significance import FEWEST_SEEDS

HALF_SPENT_AT = 15  # Seeds.
GRID_POINTS = 400
Grid = Float[np.ndarray, " points"]


def looks(first: int, most: int) -> list[int]:
    """The seeds of each variant at each look. A batch adds a fifth."""
    counts = [min(max(first, FEWEST_SEEDS), most)]
    while counts[-1] < most:
        counts.append(min(counts[-1] + math.ceil(counts[-1] / 5), most))
    return counts


def levels(counts: Sequence[int], error: float) -> list[float]:
    """Each look's two-sided level, such that any of their intervals misses with chance `error`.

    With no difference, the sum over seeds is a random walk. Armitage's recursion carries the mass
    of the walks that no look has stopped.
    """
    from scipy.optimize import brentq  # It takes a fifth of a second to import.

    spent = [0, *(n**2 / (n**2 + HALF_SPENT_AT**2) for n in counts[:-1]), 1]
    sums, mass, found = np.zeros(1), np.ones(1), []
    for seeds, added, share in zip(counts, np.diff([0, *counts]), np.diff(spent), strict=True):
        step = np.sqrt(added)
        bound = brentq(_excess, 0, 10 * np.sqrt(seeds), (sums, mass, step, share * error))
        found.append(float(2 * special.ndtr(-bound / np.sqrt(seeds))))
        edges = np.linspace(-bound, bound, GRID_POINTS + 1)
        mass = np.diff(special.ndtr((edges[:, None] - sums) / step) @ mass)
        sums = (edges[1:] + edges[:-1]) / 2
    return found


def _excess(bound: float, sums: Grid, mass: Grid, step: float, allowed: float) -> float:
    """By how much the chance that a walk now steps beyond ±bound is more than allowed."""
    return float(2 * special.ndtr((sums - bound) / step) @ mass) - allowed

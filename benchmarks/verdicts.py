"""How often studies reach a false verdict, and how many seeds they take, on simulated scores."""

from itertools import combinations, count

import numpy as np
from scipy import stats

from valuerl import figures
from valuerl.reports import estimates
from valuerl.reports.decisions import UNDECIDED, verdict
from valuerl.reports.significance import LEVEL, difference, difference_test, holm
from valuerl.studies.looks import levels, looks

STUDIES = 2_000
rng = np.random.default_rng(19)


def two_clusters(size, solved=0.5):
    return 2 * (rng.random(size) < solved) + rng.normal(0, 0.05, size)


# Each has a standard deviation of 1.
SCORES = {
    "normal": lambda size: rng.normal(size=size),
    "skewed": lambda size: -rng.lognormal(size=size) / np.sqrt(np.e * (np.e - 1)),
    "two clusters": two_clusters,
}


def decided(scores, margin, first=5):
    """Of [studies, variants, seeds]: each later variant's verdict, and the mean seeds trained."""
    studies, variants, most = scores.shape
    verdicts = np.full((studies, variants - 1), UNDECIDED)
    taken = np.zeros(verdicts.shape)
    counts = looks(first, most)
    for seeds, level in zip(counts, levels(counts, LEVEL / (variants - 1)), strict=True):
        later, earliest = np.broadcast_arrays(scores[:, 1:, :seeds], scores[:, :1, :seeds])
        still_open = verdicts == UNDECIDED
        verdicts[still_open] = verdict(later, earliest, level, margin, most)[still_open]
        taken[still_open] = seeds
    return verdicts, np.mean(taken.sum(axis=1) + taken.max(axis=1)) / variants


def ahead(scores, gap):
    return scores + gap * (np.arange(scores.shape[1]) > 0)[:, None]


def any_of(verdicts, *false):
    return np.isin(verdicts, false).any(axis=1).mean()


def false_claims(draw, variants, measures, seeds):
    """In a study with fixed seeds, which compares every pair."""
    scores = draw((STUDIES, variants, measures, seeds))
    first, second = (
        scores[:, side].reshape(STUDIES, -1, seeds)
        for side in np.transpose([*combinations(range(variants), 2)])
    )
    _, low, high = difference(first, second, LEVEL)
    p = np.ones(low.shape)
    for place in zip(*np.nonzero((low > 0) | (high < 0)), strict=True):  # No other can be claimed.
        p[place] = difference_test([(first[place], second[place])]).p
    return np.mean([holm(study).min() <= LEVEL for study in p])


def fixed_seeds(draw, variants, power):
    """What Student's test needs for this power, with Bonferroni's correction."""
    first, second = draw((2, 5 * STUDIES, 100))
    for seeds in count(5):
        test = stats.ttest_ind(first[:, :seeds] + 1, second[:, :seeds], axis=1)
        if np.mean((test.pvalue <= LEVEL / (variants - 1)) & (test.statistic > 0)) >= power:
            return seeds


def errors(draw, variants):
    fixed = max(false_claims(draw, variants, m, n) for m in (1, 4) for n in (5, 6, 10, 20))
    confirmed, _ = decided(draw((STUDIES, variants, 5)), 0)
    scores = draw((STUDIES, variants, 50))
    equal, _ = decided(scores, 0.5)
    apart = max(
        any_of(decided(ahead(scores, x), x)[0], "alike", "worse") for x in (0.25, 0.5, 1, 2)
    )
    return (
        f"fixed seeds at worst {fixed:.1%}, one look {any_of(confirmed, 'better', 'worse'):.1%}, "
        f"[decide] {any_of(equal, 'better', 'worse'):.1%} if equal and "
        f"{apart:.1%} at the margin"
    )


def power(draw, variants, most):
    verdicts, seeds = decided(ahead(draw((STUDIES, variants, most)), 1), 0.5)
    found = np.mean(verdicts == "better")
    fixed = fixed_seeds(draw, variants, found)
    return f"max_seeds {most}: {found:.1%} found with {seeds:.1f} seeds, against {fixed} fixed"


def coverage(draw, seeds):
    """Of the intervals of the mean, the IQM and the probability of improvement."""
    many, studies = draw(10**6), draw((STUDIES // 4, 2, seeds))
    intervals = {
        "mean": (many.mean(), [figures.mean(a) for a, _ in studies]),
        "IQM": (stats.trim_mean(many, 0.25), [estimates.iqm([a]) for a, _ in studies]),
        "improvement": (0.5, [estimates.probability_of_improvement([(a, b)]) for a, b in studies]),
    }
    return ", ".join(
        f"{name} {np.mean([x.low <= truth <= x.high for x in found]):.0%}"
        for name, (truth, found) in intervals.items()
    )


if __name__ == "__main__":
    print(f"The error of a rate of 5% is ±{1.96 * np.sqrt(0.05 * 0.95 / STUDIES):.1%}.")
    for name, draw in SCORES.items():
        for variants, most in ((2, 20), (6, 32)):
            print(f"{name}, {variants} variants", f"false: {errors(draw, variants)}", sep="\n  ")
            print(*(f"  {power(draw, variants, seeds)}" for seeds in (most, 50)), sep="\n")
        print(f"{name}, coverage with 5 seeds: {coverage(draw, 5)}", flush=True)
    for solved in ((0.7, 0.5), (0.9, 0.7), (1.0, 0.8), (1.0, 0.9), (1.0, 0.95)):
        scores = two_clusters((STUDIES, 2, 50), np.array(solved)[:, None])
        for most in (20, 50):
            verdicts, _ = decided(scores[..., :most], margin=2 * (solved[0] - solved[1]))
            false = any_of(verdicts, "alike", "better")
            print(f"Solving {solved} of seeds, max_seeds {most}, at the margin: {false:.1%}")
    steady, erratic = rng.normal(1.6, 0.05, (STUDIES, 50)), two_clusters((STUDIES, 50), 0.8)
    for first in (5, 20):
        verdicts, _ = decided(np.stack([steady, erratic], axis=1), 0, first)
        false = any_of(verdicts, "better", "worse")
        print(f"Equal means, and one fails one seed in five, from {first} seeds: {false:.1%}")
    scores = rng.normal(size=(STUDIES, 2, 50))
    for margin in (0.75, 1, 2):
        verdicts, seeds = decided(scores, margin)
        print(f"Equal, margin {margin}: {any_of(verdicts, 'alike'):.1%} alike, {seeds:.1f} seeds")

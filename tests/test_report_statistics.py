"""The estimates and tests, against rliable, SciPy and data with no difference in it."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from valuerl import figures
from valuerl.reports import estimates, significance
from valuerl.reports.significance import (
    LEVEL,
    difference,
    difference_test,
    holm,
    mean_test,
    rank_test,
)

# Seeds × environments, with ties. The expected figures are rliable 1.2.0's on these scores.
X = np.array(
    [
        [0.91, 0.32, 1.10],
        [0.55, 0.48, 0.74],
        [0.78, 0.05, 0.95],
        [0.62, 0.48, 1.32],
        [0.13, 0.67, 0.88],
        [0.84, 0.39, 0.41],
        [0.70, 0.21, 1.02],
    ]
)
Y = np.array(
    [
        [0.55, 0.12, 0.95],
        [0.31, 0.48, 0.52],
        [0.66, 0.27, 0.61],
        [0.08, 0.02, 1.15],
        [0.47, 0.35, 0.33],
    ]
)
NULLS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "skewed": lambda rng, size: rng.lognormal(size=size),
    "some seeds fail": lambda rng, size: rng.normal(250, 20, size) * (rng.random(size) < 0.7),
    "two clusters": lambda rng, size: rng.normal(0, 0.02, size) + (rng.random(size) < 0.5),
    "at the ceiling": lambda rng, size: rng.normal(500, 100, size).clip(max=500),
}


@pytest.mark.parametrize(("scores", "expected"), [(X, 0.65), (Y, 0.43222222222222223)])
def test_iqm_agrees_with_rliable(scores, expected):
    estimate = estimates.iqm(list(scores.T))
    assert estimate.value == pytest.approx(expected, abs=1e-12)
    assert estimate == estimates.iqm(list(scores.T))


def test_probability_of_improvement_agrees_with_rliable():
    estimate = estimates.probability_of_improvement(list(zip(X.T, Y.T, strict=True)))
    assert estimate.value == pytest.approx(0.7238095238095238, abs=1e-12)


def test_intervals_keep_their_width_with_few_seeds():
    three = X[:3, 0]  # Their IQM is their mean.
    assert estimates.iqm([three]) == pytest.approx(figures.mean(three), abs=0.01)
    wilson = stats.binomtest(5, 5).proportion_ci(method="wilson")  # 3 × 3 × 5 / (3 + 5 + 1) tosses.
    beats = estimates.probability_of_improvement([(three + 9, Y[:, 0])])
    assert beats == pytest.approx((1, *wilson))
    assert estimates.mean_band(pd.DataFrame([[1.0, 5.0]])).iloc[0].tolist() == pytest.approx(
        [3, 1, 5]
    )


def test_the_bootstrap_never_mixes_environments():
    assert estimates.iqm([np.zeros(4), np.ones(4)]) == (0.5, 0.5, 0.5)


def test_one_seed_gives_no_interval():
    one = np.array([3.0])
    beats = estimates.probability_of_improvement([(one, X[:, 0])])
    for estimate in (figures.mean(one), estimates.iqm([one]), beats):
        assert np.isfinite(estimate).tolist() == [True, False, False]


def test_the_interval_of_a_mean_is_students():
    scores = X[:, 0]
    expected = scores.mean(), *stats.ttest_1samp(scores, 0).confidence_interval()
    assert figures.mean(scores) == pytest.approx(expected)
    band = estimates.mean_band(pd.DataFrame([[*scores, np.nan]]))
    assert band.iloc[0].tolist() == pytest.approx(expected)


def test_p_values_agree_with_scipy():
    first, second = X[:, 1], Y[:, 1]
    welch = stats.ttest_ind(second[:3], first / 9, equal_var=False)
    assert mean_test(second[:3], first / 9) == pytest.approx((welch.pvalue, 1))
    solved = np.array([1.0] * 7 + [0]), np.array([1.0] + [0] * 7)
    chi_squared = stats.chi2_contingency([[7, 1], [1, 7]], correction=False).statistic * 15 / 16
    assert mean_test(*solved) == pytest.approx((stats.chi2.sf(chi_squared, 1), 1))
    first, second = X[:, 0] + 0.001, Y[:, 0]
    assert rank_test([(second, first)]) == pytest.approx(
        (stats.mannwhitneyu(first, second, method="exact").pvalue, -1)
    )
    first, second = np.random.default_rng(0).integers(0, 9, (2, significance.MOST_EXACT_SEEDS))
    assert rank_test([(first, second)]).p == pytest.approx(stats.mannwhitneyu(first, second).pvalue)


@pytest.mark.parametrize("level", [0.3, 0.05, 0.002])
def test_an_interval_ends_where_the_test_has_its_level(level):
    first, second = X[:, 0], Y[:, 2]
    for shift in difference(first, second, level)[1:]:
        assert mean_test(first - shift, second).p == pytest.approx(level)
    assert difference(first + 1e6, second, 1e-4)[1] == -np.inf


def test_two_clusters_that_fell_apart_by_luck_are_not_told_apart_among_many():
    lucky, unlucky = 250 + X[:5, 0], -100 + X[:5, 1]
    assert difference_test([(lucky, unlucky)]).p >= 2 / 2**10  # The chance of just that.


def test_the_pooled_test_counts_permutations_within_environments():
    apart = [(np.arange(3) + 10.0 + shift, np.arange(3.0) + shift) for shift in (0, 100, 1000)]
    assert difference_test(apart) == pytest.approx((2 / 20**3, 1))
    tied = np.full(5, 500.0), np.full(5, 9.0)
    assert difference_test([tied]) == pytest.approx((2 * stats.norm.sf(3), 1))
    assert difference_test([(tied[0], tied[0])]).p == 1


def test_too_few_seeds_are_not_tested_however_far_apart():
    assert difference_test([(np.arange(4) + 1e6, np.arange(50.0))]) is None
    assert difference_test([(np.arange(2) + 1e6, np.arange(2.0))] * 9) is None


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.9]).tolist() == pytest.approx([0.09, 0.04, 0.09, 0.9])


@pytest.mark.parametrize("null", NULLS)
@pytest.mark.parametrize(("variants", "envs", "seeds"), [(2, 1, 5), (4, 1, 5), (3, 3, 3)])
def test_equal_variants_are_rarely_told_apart(null, variants, envs, seeds):
    studies = NULLS[null](np.random.default_rng(0), (400, variants, envs, seeds))
    false_claims = 0
    for study in studies:
        pairs = [list(zip(a, b, strict=True)) for a, b in combinations(study, 2)]
        false_claims += holm([difference_test(pair).p for pair in pairs]).min() <= LEVEL
    assert false_claims <= stats.binom.ppf(0.99, len(studies), LEVEL)


def test_a_large_difference_is_found_with_five_seeds():
    studies = np.random.default_rng(0).normal(size=(200, 2, 5))
    assert np.mean([difference_test([(a + 3, b)]).p <= LEVEL for a, b in studies]) > 0.9

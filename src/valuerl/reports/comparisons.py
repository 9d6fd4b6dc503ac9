"""Variants set against each other, in each environment and over all that they share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from valuerl.figures import Estimate
from valuerl.reports.estimates import Sample, probability_of_improvement
from valuerl.reports.measures import MEASURES, Measure
from valuerl.reports.results import Group, Results
from valuerl.reports.significance import FEWEST_POOLED_SEEDS, LEVEL, Outcome, difference_test, holm

MOST_VARIANTS_IN_PAIRS = 12


@dataclass(frozen=True)
class Pairing:
    first: str
    second: str
    samples: dict[str, Sample]  # By environment. More than one means that they are pooled.

    @property
    def scope(self) -> str:
        envs = list(self.samples)
        return envs[0] if len(envs) == 1 else f"{len(envs)} environments pooled"

    @property
    def fewest_seeds(self) -> int:
        return min(len(scores) for sample in self.samples.values() for scores in sample)

    @property
    def means(self) -> tuple[float, float]:
        """Missing when pooled, since the environments' units differ."""
        (first, second), *others = self.samples.values()
        return (np.nan, np.nan) if others else (float(first.mean()), float(second.mean()))


@dataclass(frozen=True)
class Comparison:
    pairing: Pairing
    measure: Measure
    outcome: Outcome | None  # None if the seeds are too few to test.
    adjusted_p: float = np.nan

    @property
    def winner(self) -> str | None:
        if self.outcome is None or not self.adjusted_p <= LEVEL:
            return None
        first_wins = (self.outcome.sign > 0) == self.measure.higher_wins
        return self.pairing.first if first_wins else self.pairing.second

    @property
    def probability(self) -> Estimate:
        """That a seed of the first does better. It has no unit, so it serves when pooled too."""
        sign, samples = 1 if self.measure.higher_wins else -1, self.pairing.samples.values()
        return probability_of_improvement([(sign * a, sign * b) for a, b in samples])

    @property
    def verdict(self) -> str:
        if self.outcome is None:
            return "too few seeds"
        return "not supported" if self.winner is None else "supported"


def compare(results: Results) -> list[Comparison]:
    """Every comparison of the report. The tested ones are corrected together, as one family."""
    found = [
        Comparison(pairing, measure, difference_test(list(pairing.samples.values())))
        for measure in MEASURES.values()
        for pairing in _pairings(results, measure.sample, FEWEST_POOLED_SEEDS)
    ]
    adjusted = iter(holm([c.outcome.p for c in found if c.outcome]))
    return [replace(c, adjusted_p=float(next(adjusted))) if c.outcome else c for c in found]


def improvements(results: Results) -> list[tuple[Pairing, Estimate]]:
    """The probability of improvement in final raw return."""
    return [
        (pairing, probability_of_improvement(list(pairing.samples.values())))
        for pairing in _pairings(results, MEASURES["final_return"].sample, 1)
    ]


def _pairings(
    results: Results, sample_of: Callable[[Group, Group], Sample | None], fewest_pooled: int
) -> Iterator[Pairing]:
    pairs: dict[tuple[str, str], dict[str, Sample]] = {}
    for env, groups in results.by_env.items():
        for first, second in _pairs(groups):
            sample = None if first.shares_runs_with(second) else sample_of(first, second)
            if sample and all(map(len, sample)):
                pairs.setdefault((first.variant, second.variant), {})[env] = sample
                yield Pairing(first.variant, second.variant, {env: sample})
    for names, samples in pairs.items():
        pooled = {env: s for env, s in samples.items() if min(map(len, s)) >= fewest_pooled}
        if len(pooled) > 1:
            yield Pairing(*names, pooled)


def _pairs(groups: list[Group]) -> list[tuple[Group, Group]]:
    """Later variants come first, as the challengers. A large grid meets only its first variant."""
    if len(groups) > MOST_VARIANTS_IN_PAIRS:
        return [(group, groups[0]) for group in groups[1:]]
    return [(later, earlier) for earlier, later in combinations(groups, 2)]

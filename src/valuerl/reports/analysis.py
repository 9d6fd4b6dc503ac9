"""Every statistic of a report, worked out once for the CSVs, tables, figures and findings."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from valuerl import figures
from valuerl.figures import Estimate
from valuerl.reports import estimates
from valuerl.reports.comparisons import Comparison, Pairing, compare, improvements
from valuerl.reports.decisions import Decision, decisions
from valuerl.reports.results import Group, Results

NORMALISATION = (
    "In each environment, 0 is the lowest final raw return of any seed in this study and 1 is the "
    "highest (0.5 if all are equal), so the figures don't carry over to other studies."
)


class Summary(NamedTuple):
    group: Group
    final_return: Estimate
    final_iqm: Estimate
    final_deviation: float  # Over all final episodes of all seeds.
    final_clipped_return: Estimate
    q_bias: Estimate
    solved: int | None  # None where solving isn't measured.
    median_steps_to_solve: float
    median_seconds_to_solve: float


class Pooled(NamedTuple):
    variant: str
    envs: tuple[str, ...]
    runs: int
    iqm: Estimate


@dataclass(frozen=True)
class Analysis:
    results: Results
    summaries: list[Summary]
    pooled: list[Pooled]
    improvements: list[tuple[Pairing, Estimate]]
    comparisons: list[Comparison]
    decisions: list[Decision]


def analyse(results: Results) -> Analysis:
    summaries = [_summarise(group) for group in results.groups]
    # Further tests would add to the false verdicts of a study that has questions of its own.
    comparisons = [] if results.design else compare(results)
    return Analysis(
        results, summaries, _pool(results), improvements(results), comparisons, decisions(results)
    )


def _summarise(group: Group) -> Summary:
    returns = group.finals("mean_return")
    episodes = [score for run in group.runs if run.final for score in run.final.returns]
    solves = [run.solve for run in group.solvers]
    return Summary(
        group,
        figures.mean(returns),
        estimates.iqm([returns]),
        estimates.deviation(episodes),
        figures.mean(group.finals("mean_clipped_return")),
        figures.mean(group.finals("q_bias")),
        sum(solve is not None for solve in solves) if solves else None,
        _median_wait([solve.step if solve else np.inf for solve in solves]),
        _median_wait([solve.seconds if solve else np.inf for solve in solves]),
    )


def _median_wait(waits: list[float]) -> float:
    """An unsolved seed waits for ever, so the median exists only if most seeds solved."""
    median = float(np.median(waits)) if waits else np.nan
    return median if np.isfinite(median) else np.nan


def _pool(results: Results) -> list[Pooled]:
    normalised: dict[str, dict[str, np.ndarray]] = {variant: {} for variant in results.variants}
    for env, groups in results.by_env.items():
        scores = {group.variant: group.finals("mean_return") for group in groups}
        everyone = np.concatenate(list(scores.values()))
        for variant, own in scores.items():
            if len(own):
                span = np.ptp(everyone)
                scaled = (own - everyone.min()) / span if span else np.full(len(own), 0.5)
                normalised[variant][env] = scaled
    return [
        Pooled(variant, tuple(own), sum(map(len, own.values())), estimates.iqm([*own.values()]))
        for variant, own in normalised.items()
        if len(own) > 1
    ]

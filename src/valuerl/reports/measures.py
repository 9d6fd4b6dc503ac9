"""The figures on which two variants are compared, as one number per seed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from valuerl.errors import unknown
from valuerl.reports.estimates import Sample
from valuerl.reports.results import Group
from valuerl.settings.recipes import BASELINE

DISTURBANCES = {"state_noise": "state noise", "action_disturb": "action disturbance"}


@dataclass(frozen=True)
class Measure:
    key: str  # As a study's file names it.
    name: str
    claim: str  # Completes "A ... than B".
    higher_wins: bool
    scores: Callable[[Group, Group], Sample | None]
    applies: Callable[[Group, Group], bool] = lambda *_: True  # By their settings alone.
    needs: str = ""  # What `applies` asks for.
    proviso: str = ""  # Ends the claim.

    def sample(self, first: Group, second: Group) -> Sample | None:
        return self.scores(first, second) if self.applies(first, second) else None


def find_measure(name: str) -> Measure:
    """By its key, or by its name in a report."""
    words = name.lower().replace("_", " ").replace("-", " ").split()
    for measure in MEASURES.values():
        if words in (measure.key.split("_"), measure.name.lower().split()):
            return measure
    raise unknown("measure", name, MEASURES)


def _finals(name: str, first: Group, second: Group) -> Sample:
    return first.finals(name), second.finals(name)


def _curve_mean(column: str, first: Group, second: Group) -> Sample | None:
    curves = [group.by_seed("evaluations", column, finished=True) for group in (first, second)]
    a, b = _shared_rows(*curves)
    return (a.mean(axis=0), b.mean(axis=0)) if len(a) > 1 else None


def _steps_to_solve(first: Group, second: Group) -> Sample | None:
    """Unsolved seeds count as the budget. Scheduled steps leave out the size of a round."""
    if not (first.solvers and second.solvers):
        return None
    budget = min(record.settings.steps for record in first.records + second.records)
    a, b = (
        np.array([run.solve.scheduled_step if run.solve else budget for run in group.finished])
        for group in (first, second)
    )
    return np.minimum(a, budget), np.minimum(b, budget)


def _absolute_q_bias(first: Group, second: Group) -> Sample:
    return np.abs(first.finals("q_bias")), np.abs(second.finals("q_bias"))


def _return_lost(kind: str, first: Group, second: Group) -> Sample | None:
    """The return at the mildest level, less the mean at the others."""
    if not all(any(run.sweep for run in group.runs) for group in (first, second)):
        return None
    a, b = _shared_rows(first.swept(kind).dropna(axis=1), second.swept(kind).dropna(axis=1))
    return (a[0] - a[1:].mean(axis=0), b[0] - b[1:].mean(axis=0)) if len(a) > 1 else None


def _shared_rows(first: pd.DataFrame, second: pd.DataFrame) -> Sample:
    """The rows that every seed of both has."""
    first, second = first.dropna().align(second.dropna(), join="inner", axis=0)
    return first.to_numpy(), second.to_numpy()


def _have_environments(*groups: Group) -> bool:
    return all(record.has_env for group in groups for record in group.records)


def _both_clip(*groups: Group) -> bool:
    return all(group.clips_rewards for group in groups)


def _have_curves(clipped: bool, *groups: Group) -> bool:
    settings = [record.settings for group in groups for record in group.records]
    return clipped == _both_clip(*groups) and all(0 < s.eval_every < s.steps for s in settings)


def _can_solve(*groups: Group) -> bool:
    offline = any(record.settings.offline for group in groups for record in group.records)
    return not offline and all(
        g.solved_at is not None and g.records[0].settings.eval_every for g in groups
    )


def _share_units(*groups: Group) -> bool:
    settings = [record.settings for group in groups for record in group.records]
    have_values = _have_environments(*groups) and all(s.builds_on != BASELINE for s in settings)
    return have_values and len({(s.gamma, s.clip_rewards) for s in settings}) <= 1


def _are_swept(kind: str, *groups: Group) -> bool:
    return all(
        len({x.level for run in group.runs for x in run.entry.robustness if x.kind == kind}) > 1
        for group in groups
    )


_ALL = (
    Measure(
        "final_return",
        "final raw return",
        "has a higher final raw return",
        True,
        partial(_finals, "mean_return"),
        _have_environments,
        "an environment to score on",
    ),
    Measure(
        "final_clipped_return",
        "final clipped return",
        "has a higher final clipped return",
        True,
        partial(_finals, "mean_clipped_return"),
        _both_clip,
        "clip_rewards",
    ),
    Measure(
        "return_over_training",
        "raw return over training",
        "has a higher mean raw return over training",
        True,
        partial(_curve_mean, "return"),
        partial(_have_curves, False),
        "two evaluations or more, and rewards that are not clipped",
    ),
    Measure(
        "clipped_return_over_training",
        "clipped return over training",
        "has a higher mean clipped return over training",
        True,
        partial(_curve_mean, "clipped_return"),
        partial(_have_curves, True),
        "two evaluations or more, and clip_rewards",
    ),
    Measure(
        "steps_to_solve",
        "steps to solve",
        "reaches the solving score in fewer steps",
        False,
        _steps_to_solve,
        _can_solve,
        "evaluations, new steps, and an environment with a solving score",
        ", with unsolved seeds counted at the budget",
    ),
    Measure(
        "q_bias",
        "absolute Q bias",
        "has a smaller absolute Q bias",
        False,
        _absolute_q_bias,
        _share_units,
        "the same gamma and clip_rewards, an environment, and no baseline",
    ),
    *(
        Measure(
            f"return_lost_to_{kind}",
            f"return lost to {words}",
            f"loses less return to {words}",
            False,
            partial(_return_lost, kind),
            partial(_are_swept, kind),
            f"two levels of {kind} in [robustness]",
        )
        for kind, words in DISTURBANCES.items()
    ),
)
MEASURES = {measure.key: measure for measure in _ALL}

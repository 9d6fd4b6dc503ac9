"""The figures on which two variants are compared, as one number per seed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from valuerl.reports.estimates import Sample
from valuerl.reports.results import Group

DISTURBANCES = {"state_noise": "state noise", "action_disturb": "action disturbance"}


@dataclass(frozen=True)
class Measure:
    name: str
    claim: str  # Completes "A ... than B".
    higher_wins: bool
    sample: Callable[[Group, Group], Sample | None]  # None where it doesn't apply.
    proviso: str = ""  # Ends the claim.


def final_return(first: Group, second: Group) -> Sample:
    return first.finals("mean_return"), second.finals("mean_return")


def _final_clipped_return(first: Group, second: Group) -> Sample | None:
    if not (first.clips_rewards and second.clips_rewards):
        return None
    return first.finals("mean_clipped_return"), second.finals("mean_clipped_return")


def _curve_mean(clipped: bool, first: Group, second: Group) -> Sample | None:
    if clipped != (first.clips_rewards and second.clips_rewards):
        return None
    column = "clipped_return" if clipped else "return"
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


def _absolute_q_bias(first: Group, second: Group) -> Sample | None:
    """Only where both values are in the same units."""
    units = {(r.settings.gamma, r.settings.clip_rewards) for r in first.records + second.records}
    if len(units) > 1:
        return None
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


MEASURES = (
    Measure("final raw return", "has a higher final raw return", True, final_return),
    Measure(
        "final clipped return", "has a higher final clipped return", True, _final_clipped_return
    ),
    Measure(
        "raw return over training",
        "has a higher mean raw return over training",
        True,
        partial(_curve_mean, False),
    ),
    Measure(
        "clipped return over training",
        "has a higher mean clipped return over training",
        True,
        partial(_curve_mean, True),
    ),
    Measure(
        "steps to solve",
        "reaches the solving score in fewer steps",
        False,
        _steps_to_solve,
        ", with unsolved seeds counted at the budget",
    ),
    Measure("absolute Q bias", "has a smaller absolute Q bias", False, _absolute_q_bias),
    *(
        Measure(
            f"return lost to {words}",
            f"loses less return to {words}",
            False,
            partial(_return_lost, kind),
        )
        for kind, words in DISTURBANCES.items()
    ),
)

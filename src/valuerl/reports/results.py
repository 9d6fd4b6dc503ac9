"""What a run or a study has written so far, by environment, variant and seed."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from valuerl.envs.layers import WRAPPED_REWARDS
from valuerl.reports.manifest import Design, Entry, Search
from valuerl.storage.folder import Record

Status = Literal["finished", "unfinished", "not started", "failed", "damaged"]


class Scored(BaseModel):
    """An evaluation, as a result or a sweep's file holds it."""

    returns: list[float] = Field(min_length=1)
    mean_return: float
    mean_clipped_return: float
    q_bias: float | None = None
    q_bias_share: float | None = None
    capped_episodes: int = 0
    protocol: str = ""
    name: str | None = None  # Of a baseline.
    tracked: dict[str, list[float]] = {}


class Ranged(BaseModel):
    value: float | None
    interval: tuple[float, float] | None = None
    reason: str = ""  # Why there is no value.


class Estimated(Ranged):
    """A policy's value, from its log."""

    logged: Ranged
    gain: Ranged | None = None
    baseline: Ranged | None = None


class Result(BaseModel):
    steps: int
    wall_seconds: float
    stopped_early: bool = False
    policy_step: int | None = None
    final: Scored | None
    baseline: Scored | None = None
    estimate: Estimated | None = None
    notes: list[str] = []


class Solve(NamedTuple):
    step: float
    scheduled_step: float
    seconds: float


@dataclass(frozen=True)
class SeedRun:
    entry: Entry
    status: Status
    problem: str = ""
    record: Record | None = None
    result: Result | None = None
    logs: dict[str, pd.DataFrame] = field(default_factory=dict)  # Only those that have rows.
    sweep: dict[tuple[str, float], Scored] = field(default_factory=dict)  # By kind and level.

    @property
    def final(self) -> Scored | None:
        return self.result.final if self.result else None

    @property
    def steps(self) -> int:
        if self.result:
            return self.result.steps
        return max((int(log["step"].iloc[-1]) for log in self.logs.values()), default=0)

    @cached_property
    def curves(self) -> dict[str, pd.DataFrame]:
        """The evaluations and the training log, each with one row per scheduled step."""
        return {name: _step_means(log) for name, log in self.logs.items() if name != "timing"}

    @cached_property
    def solve(self) -> Solve | None:
        """The first evaluation whose mean raw return reached the solving score."""
        if not self.record or self.record.solved_at is None or "evaluations" not in self.logs:
            return None
        curve = self.curves["evaluations"]
        reached = curve.loc[curve["return"] >= self.record.solved_at, "step"]
        if reached.empty:
            return None
        step, seconds = reached.iloc[0], np.nan
        if (timing := self.logs.get("timing")) is not None:
            seconds = timing.loc[timing["step"] == step, "seconds"].max()
        return Solve(float(step), float(reached.index[0]), float(seconds))


@dataclass(frozen=True)
class Group:
    """The seeds of one variant on one environment."""

    env: str
    variant: str
    runs: list[SeedRun]

    @cached_property
    def records(self) -> list[Record]:
        return [run.record for run in self.runs if run.record]

    @cached_property
    def finished(self) -> list[SeedRun]:
        return [run for run in self.runs if run.result]

    @property
    def solved_at(self) -> float | None:
        return self.records[0].solved_at if self.records else None

    @property
    def clips_rewards(self) -> bool:
        return any(record.settings.clip_rewards for record in self.records)

    @property
    def reward_wrappers(self) -> str:
        """The names of those that its returns went through, if any."""
        return self.records[0].protocol.partition(f"{WRAPPED_REWARDS} ")[2] if self.records else ""

    @property
    def solvers(self) -> list[SeedRun]:
        """The seeds that had their chance to solve. A failed one counts, as unsolved."""
        if self.solved_at is None or not self.records[0].settings.eval_every:
            return []
        return [run for run in self.runs if "evaluations" in run.logs or run.status == "failed"]

    def finals(self, name: str) -> np.ndarray:
        """One figure of the final episodes, for each seed that has it."""
        values = np.array([getattr(run.final, name) for run in self.runs if run.final], float)
        return values[np.isfinite(values)]

    def by_seed(self, log: str, column: str, finished: bool = False) -> pd.DataFrame:
        """A row per scheduled step, and a column per seed."""
        runs = self.finished if finished else self.runs
        curves = [run.curves[log][column] for run in runs if column in run.curves.get(log, ())]
        if not curves:
            return pd.DataFrame(dtype=float)
        return pd.concat(curves, axis=1, ignore_index=True).sort_index().dropna(how="all")

    def swept(self, kind: str) -> pd.DataFrame:
        """Mean raw returns: a row per level of the disturbance, and a column per seed."""
        seeds = [
            {level: scored.mean_return for (k, level), scored in run.sweep.items() if k == kind}
            for run in self.runs
        ]
        return pd.DataFrame([seed for seed in seeds if seed], dtype=float).T.sort_index()

    def finished_among(self, seeds: Collection[int]) -> "Group":
        return replace(self, runs=[run for run in self.finished if run.entry.seed in seeds])

    def shares_runs_with(self, other: "Group") -> bool:
        folders = {Path(run.entry.folder) for run in self.runs}
        return any(Path(run.entry.folder) in folders for run in other.runs)


@dataclass(frozen=True)
class Results:
    name: str
    description: str
    groups: list[Group]
    variants: list[str]
    design: Design | None
    searches: list[Search]

    @property
    def runs(self) -> list[SeedRun]:
        return [run for group in self.groups for run in group.runs]

    @cached_property
    def by_env(self) -> dict[str, list[Group]]:
        envs = dict.fromkeys(group.env for group in self.groups)
        return {env: [group for group in self.groups if group.env == env] for env in envs}


def _step_means(log: pd.DataFrame) -> pd.DataFrame:
    """In NumPy, since a groupby for each of a study's runs adds up to seconds."""
    values, columns = log.to_numpy(), list(log.columns)
    weights = np.isfinite(values).astype(float)
    if "q_bias" in columns:  # A mean over an episode's steps, so longer ones weigh more.
        weights[:, columns.index("q_bias")] *= values[:, columns.index("q_bias_steps")]
    steps, rows = np.unique(values[:, columns.index("scheduled_step")], return_inverse=True)
    sums, totals = np.zeros((2, len(steps), len(columns)))
    np.add.at(sums, rows, np.nan_to_num(values) * weights)
    np.add.at(totals, rows, weights)
    return pd.DataFrame(sums / np.where(totals > 0, totals, np.nan), steps, log.columns)

"""The search of one variant's settings: trials that are runs like any other, and their winner.

A trial is chosen, and its bars are set, from the trials at least `parallel` before it. So the
search is the same with any number of workers, and after any interruption.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from valuerl.errors import UsageError
from valuerl.reports.manifest import Scale, Search, Trial, TrialRun
from valuerl.reports.measures import find_measure
from valuerl.reports.reading import read_run
from valuerl.reports.results import Group
from valuerl.studies.file import FIRST_TRIAL_SEED, Cell, Study
from valuerl.studies.identity import digest
from valuerl.studies.jobs import Ended, Job, plan_cell
from valuerl.studies.pruning import bars_after, falls_short, rung_scores
from valuerl.studies.questions import check_applies
from valuerl.studies.sampling import History, Space
from valuerl.studies.tables import Range, Robustness, SearchTable, Span


class Tuning:
    def __init__(self, cells: list[Cell], table: SearchTable, steps: Any) -> None:
        """Checks each choice and each end of a range. `ranges` holds those that the cells use."""
        self._cells, self._table, self._steps = cells, table, steps
        self._measure, variant = find_measure(table.measure), cells[0].variant
        if self._measure.key.startswith("return_lost_to"):
            raise UsageError(f"Trials leave out [robustness], so they have no {self._measure.key}.")
        probes, self.ignored = [], dict.fromkeys(table.ranges, "")
        for values in _probes(table.ranges):
            for cell in cells:
                job, ignored = plan_cell(replace(cell, tried=values), Robustness(), steps)
                self.ignored = {name: ignored[name] for name in self.ignored if name in ignored}
                probes.append(job)
        self.ranges = {name: x for name, x in table.ranges.items() if name not in self.ignored}
        self.candidates = {x.env: [job for job in probes if job.env == x.env] for x in cells}
        for env, own in self.candidates.items() if self.ranges else ():
            check_applies(self._measure, {(env, variant): own})
            if table.prune and not all(job.record.settings.eval_every for job in own):
                raise UsageError("Pruning needs evaluations. Set eval_every, or prune = false.")
        used = [job.record.settings.in_use() for job in probes]
        for name, given in self.ranges.items():
            if isinstance(given, Span) and any(type(x.get(name)) is bool for x in used):
                raise UsageError(f"In [search], {name} takes the choices [true, false].")
        whole = [name for name in self.ranges if any(type(x.get(name)) is int for x in used)]
        self._space = Space(self.ranges, whole)
        self._running: dict[tuple[int, str], Job] = {}
        # The probes tell what the choices are.
        shapes = {name: x if isinstance(x, Span) else len(x) for name, x in self.ranges.items()}
        self.record = Search(
            variant=variant,
            key=digest([job.made_from for job in probes], shapes, self._measure.key, table.prune),
            measure=self._measure.key,
            planned=table.trials,
            scales={name: _scale(x) for name, x in self.ranges.items()},
        )

    def take_up(self, stored: Sequence[Search]) -> None:
        """Failed trials are tried again, until the search has a winner."""
        for search in stored:
            if (search.variant, search.key) == (self.record.variant, self.record.key):
                self.record.trials = search.model_copy(deep=True).trials[: self._table.trials]
                for run in self.record.runs:
                    if run.state == "failed" and search.winner is None:
                        run.state, run.error = "unfinished", None

    def wanted(self, ended: Ended, folder: Path) -> Iterator[Job]:
        """Take note of the runs that have ended, and yield those that can start."""
        trials = self.record.trials
        for (number, env), job in list(self._running.items()):
            if job.name in ended:
                self._note(trials[number].runs[env], job, ended[job.name], folder)
                del self._running[number, env]
        for number in range(self._table.trials):
            if number == len(trials):
                known = trials[: max(0, number + 1 - self._table.parallel)]
                if not all(trial.has_ended for trial in known):
                    break
                trials.append(self._next_trial(known))
            for cell in self._cells:
                is_due = trials[number].runs[cell.env].state == "unfinished"
                if is_due and (number, cell.env) not in self._running:
                    yield from self._start(number, trials[number], cell)

    @property
    def has_ended(self) -> bool:
        return len(self.record.ended_trials) == self._table.trials

    def crown(self) -> list[Cell]:
        """The winner's cells. There is none if every trial failed somewhere."""
        history, record = self._history(self.record.trials), self.record
        states = [{run.state for run in trial.runs.values()} for trial in record.trials]
        sound = [number for number, own in enumerate(states) if "failed" not in own]
        if not sound:
            return []
        record.winner = max(sound, key=lambda number: history[number][1])
        record.importance = self._space.importance(history)
        tried = self._space.values(record.trials[record.winner].point)
        return [replace(cell, variant=record.tuned, tried=tried) for cell in self._cells]

    def _next_trial(self, known: list[Trial]) -> Trial:
        point = self._space.suggest(self._history(known), len(self.record.trials))
        runs = {}
        for cell in self._cells:
            earlier = [trial.runs[cell.env].rungs for trial in known if self._table.prune]
            runs[cell.env] = TrialRun(bars=bars_after(earlier))
        return Trial(point=point, runs=runs)

    def _start(self, number: int, trial: Trial, cell: Cell) -> Iterator[Job]:
        run, tried = trial.runs[cell.env], self._space.values(trial.point)
        try:
            job, _ = plan_cell(replace(cell, tried=tried), Robustness(), self._steps)
        except UsageError as error:  # Values that are each sound may not go together.
            run.state, run.error = "failed", str(error)
            return
        job = replace(job, bars=tuple(run.bars)).with_seed(FIRST_TRIAL_SEED + number)
        run.entry, run.budget = job.entry(self.record.variant), job.steps
        trial.settings |= job.stated(tried)
        self._running[number, cell.env] = job
        yield job

    def _note(self, run: TrialRun, job: Job, error: str | None, folder: Path) -> None:
        seed = read_run(folder, job.entry(self.record.variant))
        run.steps, run.state, run.error = seed.steps, "failed", error or seed.problem or None
        if run.error:
            return
        run.rungs = rung_scores(folder / job.folder, job.steps, job.bars)
        if falls_short(run.rungs, job.bars):
            run.state, run.score = "pruned", run.rungs[-1]
            return
        group = Group(job.env, self.record.variant, [seed])
        if (sample := self._measure.sample(group, group)) and len(sample[0]):
            run.state, run.score = "finished", float(sample[0][0])
        else:
            run.error = f"It has no {self._measure.name}."

    def _history(self, trials: Sequence[Trial]) -> History:
        """Environments differ in their units, so a trial's standing is its mean rank over them."""
        merits = [[self._merit(trial.runs[cell.env]) for trial in trials] for cell in self._cells]
        standings = np.mean([_ranks(own) for own in merits], axis=0)
        return [(trial.point, float(x)) for trial, x in zip(trials, standings, strict=True)]

    def _merit(self, run: TrialRun) -> tuple[float, float]:
        """How far it got counts first, and then its score there."""
        if run.score is None:
            return 0, 0
        if run.state == "pruned":
            return len(run.rungs), run.score
        return np.inf, run.score if self._measure.higher_wins else -run.score


def tunings_of(study: Study, steps: Any) -> list[Tuning]:
    """A searched setting holds for the variants that can use it, and one of them must."""
    if study.search is None:
        return []
    variants = dict.fromkeys(cell.variant for cell in study.cells)
    every = [
        Tuning([cell for cell in study.cells if cell.variant == variant], study.search, steps)
        for variant in variants
    ]
    for name in study.search.ranges:
        if all(name in tuning.ignored for tuning in every):
            raise UsageError(f"No variant uses the searched {name}: {every[0].ignored[name]}")
    for tuning in every:
        if tuning.record.tuned in variants:
            raise UsageError(f"Rename the variant {tuning.record.tuned!r}: a winner has that name.")
    return [tuning for tuning in every if tuning.ranges]


def _probes(ranges: Mapping[str, Range]) -> Iterator[dict[str, Any]]:
    """A few sets of values, among which is every choice and every bound."""
    ends = {name: x[:2] if isinstance(x, Span) else x for name, x in ranges.items()}
    for place in range(max(map(len, ends.values()))):
        yield {name: values[place % len(values)] for name, values in ends.items()}


def _scale(given: Range) -> Scale:
    return ("log" if given.log else "between") if isinstance(given, Span) else "choices"


def _ranks(merits: list[tuple[float, float]]) -> list[float]:
    """Ties share their mean rank."""
    ordered = sorted(merits)
    return [(bisect_left(ordered, x) + bisect_right(ordered, x)) / 2 for x in merits]

"""The runs that a study needs: those of its file, and those that its results call for."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from valuerl.figures import counted
from valuerl.reports.decisions import decide
from valuerl.reports.manifest import Design, Entry, Manifest, Question
from valuerl.reports.reading import read_run
from valuerl.reports.results import Group, SeedRun
from valuerl.studies.file import Study
from valuerl.studies.jobs import Ended, Job, plan_cell, plan_jobs
from valuerl.studies.questions import Side, design_of
from valuerl.studies.search import Tuning, tunings_of


class Agenda:
    def __init__(self, study: Study, steps: Any = None) -> None:
        """Checks the whole study, and touches no file."""
        self._study, self._steps = study, steps
        first, entries = plan_jobs(study, steps)
        by_folder = {job.folder: job for job in first}
        self._cells = {(entry.env, entry.variant): by_folder[entry.folder] for entry in entries}
        self._tunings = tunings_of(study, steps)
        searches = [tuning.record for tuning in self._tunings]
        sides = {side: [job] for side, job in self._cells.items()}
        for tuning in self._tunings:
            sides |= {(env, tuning.record.tuned): own for env, own in tuning.candidates.items()}
        self.manifest = Manifest(
            name=study.name,
            description=study.description,
            runs=entries,
            design=design_of(study, sides, {x.variant: x.tuned for x in searches}),
            searches=searches,
        )
        self._first, self._given = first, set[str]()
        self._entries = {(entry.env, entry.variant, entry.seed): entry for entry in entries}
        self._read: dict[str, SeedRun] = {}
        design = self.manifest.design
        self._open = dict.fromkeys(design.questions, design.looks[0]) if design else {}

    def take_up(self, stored: Manifest) -> None:
        for tuning in self._tunings:
            tuning.take_up(stored.searches)

    def more(self, ended: Ended, folder: Path) -> list[Job]:
        """The jobs that have become due, each only once. The manifest then lists them."""
        due = [job for tuning in list(self._tunings) for job in self._tune(tuning, ended, folder)]
        due, self._first = [*due, *self._first], []
        if design := self.manifest.design:
            due += [job for q in list(self._open) for job in self._ask(q, design, ended, folder)]
        new = {job.name: job for job in due if job.name not in self._given}
        self._given |= new.keys()
        return list(new.values())

    def prospects(self) -> list[str]:
        """What may still call for more runs, in a few words each."""
        trials = sum(x.record.planned - len(x.record.ended_trials) for x in self._tunings)
        if self._tunings:
            return [f"{counted(trials, 'trial')} left"]
        return [f"{counted(len(self._open), 'question')} open"] if self._open else []

    def _tune(self, tuning: Tuning, ended: Ended, folder: Path) -> Iterator[Job]:
        yield from tuning.wanted(ended, folder)
        if not tuning.has_ended:
            return
        self._tunings.remove(tuning)
        for cell in tuning.crown():
            job, _ = plan_cell(cell, self._study.robustness, self._steps)
            self._cells[cell.env, cell.variant] = job
            tuning.record.best |= job.stated(cell.tried)
            given = job.stated(job.settings.keys() - {"keep_replay", "steps_cap"})
            tuning.record.settings[cell.env] = given | {"steps": job.steps}
            yield from self._enter([(cell.env, cell.variant)], self._study.seeds)

    def _ask(self, question: Question, design: Design, ended: Ended, folder: Path) -> Iterator[Job]:
        """Look as often as the seeds that have ended allow, and yield those of the next look."""
        while question in self._open and self._cells.keys() >= {*question.sides}:
            seeds = design.seeds[: self._open[question]]
            yield from self._enter(question.sides, seeds)
            sides = [[self._entries[*side, seed] for seed in seeds] for side in question.sides]
            if not all(entry.name in ended for entries in sides for entry in entries):
                return
            groups = [self._group(entries, folder) for entries in sides]
            waits_for = decide(question, design, *groups).waits_for
            if waits_for and waits_for > len(seeds):
                self._open[question] = waits_for
            else:
                del self._open[question]

    def _enter(self, sides: list[Side], seeds: list[int]) -> Iterator[Job]:
        for seed in seeds:
            for side in sides:
                if (*side, seed) not in self._entries:
                    job = self._cells[side].with_seed(seed)
                    self._entries[*side, seed] = entry = job.entry(side[1])
                    self.manifest.runs.append(entry)
                    yield job

    def _group(self, entries: list[Entry], folder: Path) -> Group:
        for entry in entries:
            if entry.folder not in self._read:
                self._read[entry.folder] = read_run(folder, entry)
        return Group(entries[0].env, entries[0].variant, [self._read[x.folder] for x in entries])

"""Running a study."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from valuerl.interrupts import Interrupted, deferred_interrupts
from valuerl.reports.manifest import Entry
from valuerl.runs.progress import Display, display_for
from valuerl.settings.schema import Size, validate
from valuerl.storage.folder import PathLike, RunFolder, locked, slug
from valuerl.studies.agenda import Agenda
from valuerl.studies.cluster import run_on_ray
from valuerl.studies.file import read_study
from valuerl.studies.jobs import Job
from valuerl.studies.local import run_locally
from valuerl.studies.sitting import Sitting
from valuerl.studies.stored import stored_study
from valuerl.studies.work import steps_done


class _Options(BaseModel):
    workers: Annotated[Size, Field(le=10_000)] | None


@dataclass(frozen=True)
class StudyResult:
    path: Path
    report: Path
    failed: list[Entry]  # Each with its `error`.
    summary: list[dict[str, Any]] = field(repr=False)  # The rows of summary.csv.
    findings: list[str] = field(repr=False)
    reused: list[Entry] = field(repr=False)  # Those that were trained before this call.
    decisions: list[dict[str, Any]] = field(repr=False)  # The rows of decisions.csv.
    best: dict[str, dict[str, Any]] = field(repr=False)  # Each variant's winning settings.

    def __fspath__(self) -> str:
        return str(self.path)


def study(
    source: PathLike | Mapping[str, Any],
    *,
    out: PathLike | None = None,
    seeds: int | list[int] | None = None,
    steps: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
) -> StudyResult:
    """Run a study, or what is left of it, and write its report.

    `source` is a TOML file, a built-in study's name, or a dict like such a file's content. `steps`
    changes every budget, with the schedules in proportion. `ray` is a cluster's address.
    """
    workers = validate(_Options, {"workers": workers}).workers
    asked = read_study(source, seeds)
    if asked.folder and str(asked.folder) not in sys.path:
        sys.path.append(str(asked.folder))
    agenda = Agenda(asked, steps)
    folder = RunFolder.create(out or Path("studies", slug(asked.name)), "").path.absolute()
    stored_study(folder)  # A refusal comes before even the lock's file is made.

    with locked(folder), closing(display_for(progress)) as display:
        sitting = Sitting(agenda, folder)
        for line in sitting.open():
            display.say(line)
        if sitting.queue:
            _run(sitting, workers, ray, display)

        from valuerl.reports.build import report

        made = report(folder)
    return StudyResult(
        path=folder,
        report=made.page,
        failed=agenda.manifest.failures(),
        summary=made.summary,
        findings=made.findings,
        reused=[entry for entry in agenda.manifest.runs if entry.name in sitting.reused],
        decisions=made.decisions,
        best=made.best,
    )


def _run(sitting: Sitting, workers: int | None, ray: str | None, display: Display) -> None:
    jobs, runs = sitting.queue, sitting.runs
    reached: dict[str, int] = {}
    ended: dict[str, int] = {}  # With the steps that each took.

    def tick(running: list[Job]) -> None:
        poll()
        for job in running:
            reached[job.name] = max(reached.get(job.name, 0), steps_done(runs / job.name))
        steps = sum(ended.values()) + sum(min(job.steps, reached[job.name]) for job in running)
        status = ", ".join([f"{len(ended)}/{len(jobs)} runs", *sitting.agenda.prospects()])
        display.update(steps, sum(ended.get(job.name, job.steps) for job in jobs), status)

    run = partial(run_on_ray, address=ray) if ray else run_locally
    with ExitStack() as stack:
        poll = stack.enter_context(deferred_interrupts())
        outcomes = stack.enter_context(closing(run(jobs, runs, workers, tick)))
        try:
            for job, error in outcomes:
                ended[job.name] = reached.get(job.name, 0) if job.bars else job.steps
                if error:
                    display.say(f"{job.name} failed: {error}")
                sitting.note(job, error)
        except Interrupted as interrupt:
            interrupt.add_note("Run the same command again to continue the study.")
            raise

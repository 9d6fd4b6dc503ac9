"""Running a study."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from valuerl.errors import UsageError
from valuerl.reports.manifest import MANIFEST, Entry, Manifest
from valuerl.runs.folder import PathLike, RunFolder, locked, slug
from valuerl.runs.interrupts import Interrupted, deferred_interrupts
from valuerl.runs.progress import Display, display_for
from valuerl.settings.schema import Size, validate
from valuerl.studies.cluster import run_on_ray
from valuerl.studies.file import read_study
from valuerl.studies.jobs import Job, plan_jobs
from valuerl.studies.local import run_locally
from valuerl.studies.work import adopt_from_siblings, is_done, steps_done


class _Options(BaseModel):
    workers: Annotated[Size, Field(le=10_000)] | None


@dataclass(frozen=True)
class StudyResult:
    path: Path
    report: Path
    failed: list[Entry]  # Each with its `error`.
    summary: list[dict[str, Any]] = field(repr=False)  # The rows of summary.csv.
    findings: list[str] = field(repr=False)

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
    jobs, entries = plan_jobs(asked, steps)
    manifest = Manifest(name=asked.name, description=asked.description, runs=entries)
    folder = RunFolder.create(out or Path("studies", slug(asked.name)), "").path.absolute()
    if not (folder / MANIFEST).exists() and any(folder.glob("[!.]*")):
        raise UsageError(f"{folder} is not empty, and holds no study. Choose another folder.")

    with locked(folder), closing(display_for(progress)) as display:
        manifest.write(folder)
        (folder / "runs").mkdir(exist_ok=True)
        for job in jobs:
            adopt_from_siblings(job, folder / "runs" / job.name)
        left = [job for job in jobs if not is_done(job, folder / "runs" / job.name)]
        display.say(f"Study {asked.name}: {len(jobs)} runs, {len(left)} to do, in {folder}")
        if left:
            _run(left, folder, manifest, workers, ray, display)

        from valuerl.reports.build import report

        made = report(folder)
    failed = [entry for entry in manifest.runs if entry.error]
    return StudyResult(folder, made.page, failed, made.summary, made.findings)


def _run(
    jobs: list[Job],
    folder: Path,
    manifest: Manifest,
    workers: int | None,
    ray: str | None,
    display: Display,
) -> None:
    total, ended, ended_steps = sum(job.steps for job in jobs), 0, 0
    reached: dict[str, int] = {}

    def tick(running: list[Job]) -> None:
        poll()
        for job in running:
            reached[job.name] = max(
                reached.get(job.name, 0), steps_done(folder / "runs" / job.name)
            )
        steps = ended_steps + sum(min(job.steps, reached[job.name]) for job in running)
        display.update(steps, total, f"{ended}/{len(jobs)} runs")

    run = partial(run_on_ray, address=ray) if ray else run_locally
    with ExitStack() as stack:
        poll = stack.enter_context(deferred_interrupts())
        outcomes = stack.enter_context(closing(run(jobs, folder / "runs", workers, tick)))
        try:
            for job, error in outcomes:
                ended, ended_steps = ended + 1, ended_steps + job.steps
                if error:
                    display.say(f"{job.name} failed: {error}")
                    for entry in manifest.runs:
                        entry.error = error if entry.folder == f"runs/{job.name}" else entry.error
                    manifest.write(folder)
        except Interrupted as interrupt:
            interrupt.add_note("Run the same command again to continue the study.")
            raise

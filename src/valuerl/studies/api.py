"""Running a study."""

import sys
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from valuerl.figures import counted
from valuerl.interrupts import Interrupted, deferred_interrupts
from valuerl.reports.manifest import Entry, Manifest
from valuerl.reports.text import listed
from valuerl.runs.progress import Display, display_for
from valuerl.settings.schema import Size, validate
from valuerl.storage.folder import PathLike, RunFolder, locked, slug
from valuerl.studies.cluster import run_on_ray
from valuerl.studies.file import read_study
from valuerl.studies.jobs import Job, plan_jobs
from valuerl.studies.local import run_locally
from valuerl.studies.stored import (
    adopt_from_siblings,
    is_extended,
    is_finished,
    is_swept,
    make_way,
    stored_entries,
)
from valuerl.studies.work import DAMAGED, steps_done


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
    stored_entries(folder)  # A refusal comes before even the lock's file is made.

    with locked(folder), closing(display_for(progress)) as display:
        before = stored_entries(folder)
        news = make_way(folder, before, manifest.runs)
        copied_from = {entry.folder: entry.copied_from for entry in before}
        manifest.write(folder)
        (runs := folder / "runs").mkdir(exist_ok=True)
        copied = {j.name: origin for j in jobs if (origin := adopt_from_siblings(j, runs / j.name))}
        for entry in manifest.runs:
            entry.copied_from = copied.get(Path(entry.folder).name, copied_from.get(entry.folder))
        manifest.write(folder)
        trained = {job.name for job in jobs if is_finished(job, runs / job.name)}
        left = [j for j in jobs if j.name not in trained or not is_swept(j, runs / j.name)]
        display.say(
            f"Study {asked.name}: {counted(len(jobs), 'run')}, {len(left)} to do, in {folder}"
        )
        for line in filter(None, [news, _reuse(trained, copied), _damage(left, trained, runs)]):
            display.say(line)
        if left:
            _run(left, folder, manifest, workers, ray, display)

        from valuerl.reports.build import report

        made = report(folder)
    failed = [entry for entry in manifest.runs if entry.error]
    reused = [entry for entry in manifest.runs if Path(entry.folder).name in trained]
    return StudyResult(folder, made.page, failed, made.summary, made.findings, reused)


def _reuse(trained: set[str], copied: dict[str, str]) -> str | None:
    origins = Counter(copied.get(name) for name in sorted(trained))
    parts = [f"{n:,} copied from {x}" if x else f"{n:,} already here" for x, n in origins.items()]
    return f"Reused: {counted(len(trained), 'finished run')}, {listed(parts)}." if parts else None


def _damage(left: list[Job], trained: set[str], runs: Path) -> str | None:
    damaged = [
        job.name
        for job in left
        if job.name not in trained
        and RunFolder(runs / job.name).result_file.exists()
        and not is_extended(job, runs / job.name)
    ]
    if not damaged:
        return None
    return (
        f"Damaged: {listed(damaged, 4)}. What can't be finished from its checkpoint is trained "
        f"again, and its files move to {DAMAGED} in its folder."
    )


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

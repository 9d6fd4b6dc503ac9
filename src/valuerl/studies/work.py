"""One job, as a worker does it."""

import shutil
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path

import gymnasium as gym

from valuerl.envs.atari import is_atari
from valuerl.errors import RunError, UsageError
from valuerl.runs.api import resume, train
from valuerl.runs.folder import RunFolder
from valuerl.runs.interrupts import deferred_interrupts
from valuerl.runs.policy import load
from valuerl.runs.progress import Display
from valuerl.runs.scoring import evaluate
from valuerl.runs.storage import replacing_folder, write_json
from valuerl.studies.jobs import Job
from valuerl.training.cohort import Cohort

PROGRESS_FILE = ".progress"


class ProgressFile(Display):
    """Leaves the step count where the driver can read it."""

    def __init__(self, folder: Path) -> None:
        self._file, self._written_at = folder / PROGRESS_FILE, 0.0

    def update(self, steps: int, total: int, status: str) -> None:
        if time.monotonic() - self._written_at > 0.5:
            self._written_at = time.monotonic()
            with suppress(OSError):  # A full disk is for the run's own files to report.
                self._file.write_text(str(steps))

    def close(self) -> None:
        self._file.unlink(missing_ok=True)


def steps_done(folder: Path) -> int:
    with suppress(OSError, ValueError):
        return int((folder / PROGRESS_FILE).read_text())
    return 0


def _is_extended(job: Job, folder: Path) -> bool:
    with suppress(UsageError):  # No run, or a damaged one, which `resume` will name.
        return RunFolder(folder).record().settings.steps != job.steps
    return False


def is_done(job: Job, folder: Path) -> bool:
    return not _is_extended(job, folder) and all(
        path.exists() for path in (RunFolder(folder).result_file, *map(folder.joinpath, job.sweep))
    )


def work(job: Job, folder: Path) -> str | None:
    """Do what is left of a job. Returns why it failed, if it did."""
    try:
        if job.spec and not is_atari(job.spec):  # ALE registers its own, and warns of repeats.
            gym.registry.setdefault(job.spec.id, job.spec)
        run, display = RunFolder(folder), ProgressFile(folder)
        if _is_extended(job, folder):
            raise UsageError(
                f"{folder} was resumed to another budget than this study's. Move it elsewhere."
            )
        if run.record_file.exists():
            resume(folder, env=job.env, algo=run.record().settings.algo, progress=display)
        else:
            train(job.env, out=folder, progress=display, **job.settings)
        for file, options in job.sweep.items():
            if not (folder / file).exists():
                result = evaluate(load(folder), job.env, **options)
                (folder / file).parent.mkdir(exist_ok=True)
                write_json(folder / file, result.to_dict())
    except (UsageError, RunError) as error:
        return str(error)
    except (Exception, SystemExit):
        return traceback.format_exc()
    return None


def work_together(jobs: list[Job], runs: Path) -> list[str | None]:
    """Do one job, or several seeds of one variant as a cohort."""
    if len(jobs) == 1:
        return [work(jobs[0], runs / jobs[0].name)]
    cohort = Cohort(len(jobs))

    def member(job: Job) -> str | None:
        with cohort.member():
            return work(job, runs / job.name)

    with deferred_interrupts(), ThreadPoolExecutor(len(jobs)) as threads:
        outcomes = [threads.submit(copy_context().run, member, job) for job in jobs]
        return [outcome.result() for outcome in outcomes]


def adopt_from_siblings(job: Job, folder: Path) -> None:
    """Copy the run from another study beside this one, if that has finished it."""
    if RunFolder(folder).result_file.exists():
        return
    for result in sorted(folder.parents[2].glob(f"*/runs/{job.name}/result.json")):
        if _is_extended(job, result.parent):
            continue
        with replacing_folder(folder) as partial:
            shutil.copytree(result.parent, partial)
        return

"""One job, as a worker does it."""

import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from importlib import import_module
from pathlib import Path

import gymnasium as gym

from valuerl.envs.atari import is_atari
from valuerl.errors import RunError, UsageError
from valuerl.evaluation.api import evaluate
from valuerl.interrupts import deferred_interrupts
from valuerl.policy import load
from valuerl.runs.api import resume, train
from valuerl.runs.progress import Display
from valuerl.storage.files import Damaged, set_aside, write_json
from valuerl.storage.folder import RunFolder, locked
from valuerl.studies.jobs import Job
from valuerl.studies.sources import file_of, source_digest
from valuerl.studies.stored import is_extended, is_scored
from valuerl.training.cohort import Cohort

PROGRESS_FILE = ".progress"
DAMAGED = ".damaged"  # Hidden, so that `train` finds the folder unused.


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


def work(job: Job, folder: Path) -> str | None:
    """Do what is left of a job. Returns why it failed, if it did."""
    try:
        for module, digest in job.modules.items():
            _check_unedited(module, digest)
        if job.spec:
            if is_atari(job.spec):
                import_module("ale_py")  # First: it registers its games, and warns of repeats.
            gym.registry[job.spec.id] = job.spec
        if is_extended(job, folder):
            raise UsageError(
                f"{folder} was resumed to another budget than this study's. Move it elsewhere."
            )
        try:
            _complete(job, folder)
        except Damaged as damage:
            if not damage.path.is_relative_to(folder):
                raise
            with locked(folder):
                set_aside([*folder.glob("[!.]*")], folder / DAMAGED)
            _complete(job, folder)
    except (UsageError, RunError) as error:
        return str(error)
    except (Exception, SystemExit):
        return traceback.format_exc()
    return None


@cache  # A worker imports a file once, so later edits don't reach it.
def _check_unedited(module: str, digest: str) -> None:
    """The new code's results must not be stored under the old code's name."""
    if (file := file_of(module)) and source_digest(file) != digest:
        raise UsageError(f"{file} was edited after the study began. Run the study again.")


def _complete(job: Job, folder: Path) -> None:
    run, display, wrappers = RunFolder(folder), ProgressFile(folder), job.settings.get("wrappers")
    if run.record_file.exists() or run.result_file.exists() or run.checkpoint_folder.exists():
        from valuerl.reports.reading import check_finished

        algo = run.record().settings.algo
        resume(folder, env=job.env, algo=algo, wrappers=wrappers, progress=display)
        check_finished(run)
    else:
        train(job.env, out=folder, progress=display, **job.settings)
    for file, options in job.sweep.items():
        if not is_scored(folder / file):
            result = evaluate(load(folder), job.env, wrappers=wrappers, **options)
            (folder / file).parent.mkdir(exist_ok=True)
            write_json(folder / file, result.to_dict())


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

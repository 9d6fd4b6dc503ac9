"""One job, as a worker does it."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import gymnasium as gym

from valuerl.agents.catalog import find_algorithm
from valuerl.envs.atari import is_atari
from valuerl.errors import RunError, UsageError
from valuerl.evaluation.api import evaluate
from valuerl.evaluation.scores import Evaluation
from valuerl.interrupts import Aborted
from valuerl.policy import load
from valuerl.runs.assignments import Assignment, assign_new, assign_stored
from valuerl.runs.baseline import baseline_of, plan_baseline, score_baseline
from valuerl.runs.loop import run_together
from valuerl.runs.progress import Display
from valuerl.storage.files import Damaged, set_aside, write_json
from valuerl.storage.folder import RunFolder, locked
from valuerl.studies.jobs import Job
from valuerl.studies.pruning import falls_short, rung_scores
from valuerl.studies.sources import file_of, source_digest
from valuerl.studies.stored import is_extended, is_scored

PROGRESS_FILE = ".progress"
DAMAGED = ".damaged"  # Hidden, so that `train` finds the folder unused.
Watch = Callable[[Path], Display]  # Makes what follows the progress of the run in a folder.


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


def work_together(jobs: list[Job], runs: Path, watch: Watch = ProgressFile) -> list[str | None]:
    """Do what is left of one job, or of several of one cohort. Returns why each failed."""
    failures: list[str | None] = []
    for job, error in zip(jobs, _attempt(jobs, runs, watch), strict=True):
        if isinstance(error, Damaged) and error.path.is_relative_to(runs / job.name):
            (error,) = _attempt([job], runs, watch, afresh=True)
        if isinstance(error, KeyboardInterrupt):
            raise error
        if isinstance(error, UsageError | RunError):
            failures.append(str(error))
        else:
            failures.append("".join(traceback.format_exception(error)) if error else None)
    return failures


def _attempt(
    jobs: list[Job], runs: Path, watch: Watch, afresh: bool = False
) -> list[BaseException | None]:
    errors: dict[str, BaseException] = {}
    begun = {job.name for job in jobs if _has_begun(runs / job.name)}

    @contextmanager
    def failing_alone(*names: str) -> Iterator[None]:
        try:
            yield
        except Aborted:
            raise
        except BaseException as error:
            errors.update(dict.fromkeys(names, error))

    @contextmanager
    def ending(name: str, stack: ExitStack) -> Iterator[None]:
        """A run's stack sees its own error, and no other run's."""
        with failing_alone(name), stack:
            yield
            if name in errors:
                raise errors[name]

    with ExitStack() as stacks:
        ready: dict[str, Assignment] = {}
        for job in jobs:
            with failing_alone(job.name), ExitStack() as stack:
                if assignment := _assign(job, runs / job.name, watch, stack, afresh):
                    ready[job.name] = assignment
                    stacks.enter_context(ending(job.name, stack.pop_all()))
        with failing_alone(*ready):
            outcomes = run_together(list(ready.values())) if ready else []
            errors |= {name: error for name, error in zip(ready, outcomes, strict=True) if error}
    if not any(isinstance(error, KeyboardInterrupt) for error in errors.values()):
        for job in [job for job in jobs if job.name not in errors]:
            with failing_alone(job.name):
                if job.name in begun:
                    from valuerl.reports.reading import check_finished

                    check_finished(RunFolder(runs / job.name))
                _score(job, runs / job.name)
    return [errors.get(job.name) for job in jobs]


def _has_begun(folder: Path) -> bool:
    run = RunFolder(folder)
    return any(x.exists() for x in (run.record_file, run.result_file, run.checkpoint_folder))


def _assign(
    job: Job, folder: Path, watch: Watch, stack: ExitStack, afresh: bool
) -> Assignment | None:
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
    if afresh:
        with locked(folder):
            set_aside([*folder.glob("[!.]*")], folder / DAMAGED)
    if job.is_baseline:
        score_baseline(job.env, job.settings, folder)
        return None
    run, display, env = RunFolder(folder), watch(folder), job.env if job.record.has_env else None
    prune = partial(_falls_short, job, folder) if job.bars else None
    if not _has_begun(folder):
        return assign_new(stack, env, job.settings, folder, display, callback=prune)
    again = "wrappers", "network", "optimizer", "data", "baseline"
    code = {name: job.settings.get(name) for name in again}
    # An equal run may go by another built-in name. What to import is for the study alone to say.
    code["algo"] = find_algorithm(algo) if ":" in (algo := job.settings.get("algo", "")) else None
    return assign_stored(stack, run, None, display, env, callback=prune, **code)


def _falls_short(job: Job, folder: Path, _: Evaluation) -> bool:
    """By its log, which also holds the evaluations from before a resume."""
    return falls_short(rung_scores(folder, job.steps, job.bars), job.bars)


@cache  # A worker imports a file once, so later edits don't reach it.
def _check_unedited(module: str, digest: str) -> None:
    """The new code's results must not be stored under the old code's name."""
    if (file := file_of(module)) and source_digest(file) != digest:
        raise UsageError(f"{file} was edited after the study began. Run the study again.")


def _score(job: Job, folder: Path) -> None:
    given = job.settings.get
    for file, options in job.sweep.items():
        if not is_scored(folder / file):
            policy = (
                baseline_of(plan_baseline(job.env, job.settings))
                if job.is_baseline
                else load(folder, network=given("network"), algo=given("algo"))
            )
            result = evaluate(policy, job.env, wrappers=given("wrappers"), **options)
            (folder / file).parent.mkdir(exist_ok=True)
            write_json(folder / file, result.to_dict())

"""Training and resuming runs."""

import os
import shlex
import shutil
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium as gym

from valuerl.envs.source import EnvLike
from valuerl.errors import UsageError
from valuerl.evaluation.summary import describe_run
from valuerl.policy import Policy, load
from valuerl.runs.device import lacks_its_gpu, on_device
from valuerl.runs.plan import Algo, Plan, plan_new, plan_stored
from valuerl.runs.progress import Display, Lines, display_for
from valuerl.runs.runner import Callback, Runner
from valuerl.storage.checkpoint import Checkpoints
from valuerl.storage.files import Damaged, reading
from valuerl.storage.folder import PathLike, RunFolder, locked
from valuerl.storage.logs import has_rows, log_files


@dataclass(frozen=True)
class Run(os.PathLike[str]):
    """A finished run. It can stand wherever a run's path can."""

    path: Path
    steps: int
    updates: int
    wall_seconds: float
    score: float | None  # The policy's mean return on the final, fresh episodes.
    summary: str = field(repr=False)  # What the run came to, in plain words.
    settings: dict[str, Any] = field(repr=False)
    result: dict[str, Any] = field(repr=False)  # As in result.json.

    @cached_property
    def policy(self) -> Policy:
        return load(self.path)

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    env: EnvLike,
    algo: Algo | None = None,
    *,
    out: PathLike | None = None,
    eval_env: EnvLike | None = None,
    callback: Callback | None = None,
    progress: bool | Display = True,
    **settings: Any,
) -> Run:
    """Train an agent, in the folder `out` or a new one under runs/.

    `env` is an id, a function that makes an environment, or an instance. `algo` is a name or a
    Rule. `callback` gets each evaluation, and stops the run by returning True. Every other keyword
    is a setting; `valuerl train --help` lists them.
    """
    with ExitStack() as stack:
        stack.push(_closing_on_error(env, eval_env))
        plan = plan_new(env, {**settings, "algo": algo}, eval_env)
        if callback and not plan.record.settings.eval_every:
            raise UsageError("The callback gets evaluations, and with eval_every 0 there are none.")
        if not progress:  # Then no display shows them.
            for warning in plan.warnings:
                warnings.warn(warning, stacklevel=2)
        stack.enter_context(on_device(plan.record, plan.replay_bytes))
        if lacks_its_gpu(plan.record):
            raise UsageError("device is gpu, and JAX finds none. Is the cuda extra installed?")
        s = plan.record.settings
        folder = RunFolder.create(out, f"{plan.record.env_name}-{s.algo}-seed{s.seed}")
        folder.check_unused()
        stack.enter_context(locked(folder.path))
        folder.check_unused()  # Another process may have come first.
        stack.push(_clearing_a_false_start(folder))
        folder.write_record(plan.record)
        _runner(plan, folder, progress, callback, stack).run()
    return _finished(folder, progress)


def resume(
    run: PathLike,
    steps: int | None = None,
    *,
    env: EnvLike | None = None,
    eval_env: EnvLike | None = None,
    algo: Algo | None = None,
    wrappers: Sequence[Any] | None = None,
    callback: Callback | None = None,
    progress: bool | Display = True,
) -> Run:
    """Continue a run from its last checkpoint, to its budget or to `steps` in total.

    `steps` may be less than the budget, down to the steps already taken.
    Give `env`, `eval_env`, `algo` and `wrappers` again if the run can't rebuild them by name.
    """
    folder = RunFolder.open(run)
    with ExitStack() as stack:
        stack.push(_closing_on_error(env, eval_env))
        stack.enter_context(locked(folder.path))
        record, result = folder.record(), folder.sound_result()
        if result and steps is None:
            return _finished(folder, progress)
        plan = plan_stored(folder, steps, env, eval_env, algo, wrappers)
        s, budget = plan.record.settings, record.settings.steps
        taken = result["steps"] if result else _saved_steps(folder)
        # A run ends with a whole round, so it may pass its budget by that much.
        if s.steps < budget and s.steps <= taken - s.round_length * s.num_envs:
            raise UsageError(f"steps is the run's total, and can't fall below its {taken:,}.")
        if result and s.steps <= taken:
            return _finished(folder, progress)
        if _has_lost_its_checkpoint(folder):
            raise Damaged(
                f"{folder.path} has no checkpoint to go on from, and a fresh start would replace "
                "its policy and its logs. Train again in another folder."
            ).at(folder.checkpoint_folder)
        stack.enter_context(on_device(plan.record, plan.replay_bytes))
        _runner(plan, folder, progress, callback, stack).run(lift_early_stop=bool(result))
    return _finished(folder, progress)


def drop_replay(run: PathLike) -> None:
    """Free the disk that a finished run's replay takes. A longer resume then refills it first."""
    folder = RunFolder.open(run)
    with locked(folder.path):
        if not folder.result():
            raise UsageError(f"{folder.path} has not finished, and still needs its replay.")
        Checkpoints(folder.checkpoint_folder).drop_replay()


def _has_lost_its_checkpoint(folder: RunFolder) -> bool:
    trained = folder.policy_file.exists() or folder.result_file.exists()
    return trained and not Checkpoints(folder.checkpoint_folder).state_file.exists()


def _saved_steps(folder: RunFolder) -> int:
    checkpoints = Checkpoints(folder.checkpoint_folder)
    return checkpoints.steps() if checkpoints.state_file.exists() else 0


def _runner(
    plan: Plan,
    folder: RunFolder,
    progress: bool | Display,
    callback: Callback | None,
    stack: ExitStack,
) -> Runner:
    display = stack.enter_context(closing(display_for(progress)))
    s = plan.record.settings
    display.say(
        f"Training {s.algo} on {plan.record.env_name} for {s.steps:,} steps in {folder.path}"
    )
    if lacks_its_gpu(plan.record):
        display.say("JAX finds no GPU, so this run goes on with the CPU.")
    for warning in plan.warnings:
        display.say(warning)
    stack.push(_pointing_to_resume(folder))
    return Runner(plan, folder, display, callback, stack)


def _pointing_to_resume(folder: RunFolder) -> Any:
    def add_note(_: object, error: BaseException | None, __: object) -> None:
        saved = Checkpoints(folder.checkpoint_folder).state_file.exists()
        if error and saved and not isinstance(error, UsageError):
            command = shlex.join(["valuerl", "resume", str(folder.path)])
            error.add_note(f"To go on from the last good checkpoint: {command}")
            if isinstance(error, KeyboardInterrupt):
                error.add_note(f"(or add --steps {_saved_steps(folder)} to finish there)")

    return add_note


def _clearing_a_false_start(folder: RunFolder) -> Any:
    """A run that fails before it has learned anything leaves its folder free for the next try."""

    def clear(failure: type[BaseException] | None, *_: object) -> None:
        saved = folder.policy_file.exists() or folder.checkpoint_folder.exists()
        if failure and not saved and not has_rows(folder.path, "training"):
            for path in (*log_files(folder.path).values(), folder.record_file):
                path.unlink(missing_ok=True)
            shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)

    return clear


def _closing_on_error(*envs: EnvLike | None) -> Any:
    """Pools close their environments, but an instance may never reach one."""

    def close(failure: type[BaseException] | None, *_: object) -> None:
        for env in envs:
            if failure and isinstance(env, gym.Env):
                env.close()

    return close


def _finished(folder: RunFolder, progress: bool | Display) -> Run:
    result, settings = folder.result() or {}, folder.record().settings.in_use()
    with reading(folder.result_file):
        score = result["final"] and result["final"]["mean_return"]
        counts = result["steps"], result["updates"], result["wall_seconds"]
        summary = "\n".join(describe_run(result))
    if progress:
        (progress if isinstance(progress, Display) else Lines()).say(summary)
    return Run(folder.path.absolute(), *counts, score, summary, settings, result)

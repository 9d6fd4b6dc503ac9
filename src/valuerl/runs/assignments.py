"""Making a new or a stored run ready to train. Its stack undoes what must be, however it ends."""

import shlex
import shutil
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from valuerl.envs.source import EnvLike
from valuerl.errors import UsageError
from valuerl.figures import counted
from valuerl.runs.device import lacks_its_gpu, on_device
from valuerl.runs.events import Callback
from valuerl.runs.plan import Plan, plan_new
from valuerl.runs.progress import Display, display_for
from valuerl.runs.resuming import plan_stored
from valuerl.storage.checkpoint import Checkpoints
from valuerl.storage.files import Damaged
from valuerl.storage.folder import PathLike, RunFolder, locked
from valuerl.storage.logs import has_rows, log_files


@dataclass(frozen=True)
class Assignment:
    """A run that is checked and locked, and ready to train."""

    plan: Plan
    folder: RunFolder
    display: Display
    callback: Callback | None
    lifts_early_stop: bool = False


def assign_new(
    stack: ExitStack,
    env: EnvLike | None,
    given: Mapping[str, Any],
    out: PathLike | None,
    progress: bool | Display,
    eval_env: EnvLike | None = None,
    callback: Callback | None = None,
) -> Assignment:
    stack.push(_closing_on_error(env, eval_env))
    plan = plan_new(env, given, eval_env)
    s = plan.record.settings
    if callback and not s.eval_every:
        raise UsageError("The callback gets evaluations, and with eval_every 0 there are none.")
    if not progress:  # Then no display shows them.
        for warning in plan.warnings:
            warnings.warn(warning, stacklevel=3)
    with on_device(plan.record, plan.replay_bytes):
        if lacks_its_gpu(plan.record):
            raise UsageError("device is gpu, and JAX finds none. Is the cuda extra installed?")
    folder = RunFolder.create(out, f"{plan.record.env_name}-{s.algo}-seed{s.seed}")
    folder.check_unused()
    stack.enter_context(locked(folder.path))
    folder.check_unused()  # Another process may have come first.
    stack.push(_clearing_a_false_start(folder))
    folder.write_record(plan.record)
    return Assignment(plan, folder, _announced(plan, folder, progress, stack), callback)


def assign_stored(
    stack: ExitStack,
    folder: RunFolder,
    steps: int | None,
    progress: bool | Display,
    env: EnvLike | None,
    eval_env: EnvLike | None = None,
    callback: Callback | None = None,
    **code: Any,
) -> Assignment | None:
    """None if the run has nothing left to do."""
    stack.push(_closing_on_error(env, eval_env))
    stack.enter_context(locked(folder.path))
    record, result = folder.record(), folder.sound_result()
    if result and steps is None:
        return None
    plan = plan_stored(folder, steps, env, eval_env, **code)
    s, budget = plan.record.settings, record.settings.steps
    taken = result["steps"] if result else _saved_steps(folder)
    # A run ends with a whole round, so it may pass its budget by that much.
    if s.steps < budget and s.steps <= taken - s.round_length * s.num_envs:
        raise UsageError(f"steps is the run's total, and can't fall below its {taken:,}.")
    if result and s.steps <= taken:
        return None
    if _has_lost_its_checkpoint(folder):
        raise Damaged(
            f"{folder.path} has no checkpoint to go on from, and a fresh start would replace "
            "its policy and its logs. Train again in another folder."
        ).at(folder.checkpoint_folder)
    with on_device(plan.record, plan.replay_bytes):
        display = _announced(plan, folder, progress, stack)
    return Assignment(plan, folder, display, callback, lifts_early_stop=bool(result))


def _has_lost_its_checkpoint(folder: RunFolder) -> bool:
    trained = folder.policy_file.exists() or folder.result_file.exists()
    return trained and not folder.state_file.exists()


def _saved_steps(folder: RunFolder) -> int:
    return Checkpoints(folder.checkpoint_folder).steps() if folder.state_file.exists() else 0


def _announced(
    plan: Plan, folder: RunFolder, progress: bool | Display, stack: ExitStack
) -> Display:
    display = stack.enter_context(closing(display_for(progress)))
    s = plan.record.settings
    more = f", and up to {s.steps_cap:,} while it improves," if s.steps_cap > s.steps else ""
    updates = f"{counted(s.steps, 'update')}, from the log alone,"
    budget = updates if s.offline else f"{s.steps:,} steps{more}"
    display.say(f"Training {s.algo} on {plan.record.env_name} for {budget} in {folder.path}")
    if plan.about_the_log:
        display.say(plan.about_the_log)
    if lacks_its_gpu(plan.record):
        display.say("JAX finds no GPU, so this run goes on with the CPU.")
    for warning in plan.warnings:
        display.say(warning)
    stack.push(_pointing_to_resume(folder))
    return display


def _pointing_to_resume(folder: RunFolder) -> Any:
    def add_note(_: object, error: BaseException | None, __: object) -> None:
        if error and folder.state_file.exists() and not isinstance(error, UsageError):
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

"""Training and resuming runs."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from valuerl.agents.catalog import Algo
from valuerl.agents.resolve import Code
from valuerl.envs.source import EnvLike
from valuerl.errors import UsageError
from valuerl.evaluation.summary import describe_run
from valuerl.policy import Policy, opened
from valuerl.runs.assignments import Assignment, assign_new, assign_stored
from valuerl.runs.events import Callback
from valuerl.runs.loop import run_together
from valuerl.runs.progress import Display, Lines
from valuerl.storage.checkpoint import Checkpoints
from valuerl.storage.files import reading
from valuerl.storage.folder import PathLike, RunFolder, locked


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
    _code: Code = field(repr=False, compare=False)

    @cached_property
    def policy(self) -> Policy:
        return opened(self.path, self._code.network, self._code.algo)

    def __fspath__(self) -> str:
        return str(self.path)


def train(
    env: EnvLike | None = None,
    algo: Algo | None = None,
    *,
    out: PathLike | None = None,
    eval_env: EnvLike | None = None,
    callback: Callback | None = None,
    progress: bool | Display = True,
    **settings: Any,
) -> Run:
    """Train an agent, in the folder `out` or a new one under runs/.

    `env` is an id, a function that makes an environment, or an instance. `algo` is a name, an
    Algorithm or a Rule. `callback` gets each evaluation, and stops the run by returning True.
    With `data`, `env` may be left out. Every other keyword is a setting, and
    `valuerl train --help` lists them.
    """
    with ExitStack() as stack:
        new = assign_new(stack, env, {**settings, "algo": algo}, out, progress, eval_env, callback)
        _run_alone(new)
    return _finished(new.folder, progress, new.plan.code)


def resume(
    run: PathLike,
    steps: int | None = None,
    *,
    env: EnvLike | None = None,
    eval_env: EnvLike | None = None,
    algo: Algo | None = None,
    wrappers: Sequence[Any] | None = None,
    network: Any = None,
    optimizer: Any = None,
    data: Any = None,
    baseline: Any = None,
    callback: Callback | None = None,
    progress: bool | Display = True,
) -> Run:
    """Continue a run from its last checkpoint, to its budget or to `steps` in total.

    `steps` may be less than the budget, down to the steps already taken.
    Give the environments, the data and your own code again if the run can't rebuild them by name.
    """
    folder = RunFolder.open(run)
    again = {"algo": algo, "wrappers": wrappers, "network": network, "optimizer": optimizer}
    again |= {"data": data, "baseline": baseline}
    with ExitStack() as stack:
        stored = assign_stored(stack, folder, steps, progress, env, eval_env, callback, **again)
        if stored:
            _run_alone(stored)
    return _finished(folder, progress, stored.plan.code if stored else Code(algo, network))


def _run_alone(assignment: Assignment) -> None:
    (error,) = run_together([assignment])
    if error:
        raise error


def drop_replay(run: PathLike) -> None:
    """Free the disk that a finished run's replay takes. A longer resume then refills it first."""
    folder = RunFolder.open(run)
    with locked(folder.path):
        if not folder.result():
            raise UsageError(f"{folder.path} has not finished, and still needs its replay.")
        Checkpoints(folder.checkpoint_folder).drop_replay()


def _finished(folder: RunFolder, progress: bool | Display, code: Code) -> Run:
    result, settings = folder.result() or {}, folder.record().settings.in_use()
    with reading(folder.result_file):
        score = result["final"] and result["final"]["mean_return"]
        counts = result["steps"], result["updates"], result["wall_seconds"]
        summary = "\n".join(describe_run(result))
    if progress:
        (progress if isinstance(progress, Display) else Lines()).say(summary)
    return Run(folder.path.absolute(), *counts, score, summary, settings, result, code)

"""How far a run has come, and its record of that: the logs, the checkpoints and the policy's file.

The policy's file is written just after a checkpoint that holds it, so that a resume never takes a
policy back.
"""

import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from valuerl.agents.models import Model
from valuerl.imports import import_extra
from valuerl.networks.pytree import from_named, to_named
from valuerl.policy import Policy
from valuerl.runs import events
from valuerl.runs.assignments import Assignment
from valuerl.runs.events import Evaluated, Event, Listener, Noted
from valuerl.runs.keeper import Keeper
from valuerl.storage.checkpoint import Checkpoints
from valuerl.storage.files import reading, set_aside, writing
from valuerl.storage.logs import Logs, has_rows, log_files
from valuerl.training.trainee import Trainee


@dataclass
class Bookmarks:
    """What a run must remember across a resume, beside its training and its policy."""

    seconds: float = 0.0
    logged_step: int = 0
    evaluated_step: int = 0
    stopped_early: bool = False
    notes: list[str] = field(default_factory=list)


class Unscored(NamedTuple):
    """An evaluation that has fallen due. Until it is over, checkpoints hold it."""

    model: Model
    step: int
    scheduled_step: int
    seconds: float


class Ledger:
    def __init__(self, assignment: Assignment, trainee: Trainee, started: float) -> None:
        """Begins or restores the trainee. Nothing on disk changes before `open`."""
        self._assignment, self.trainee, self._started = assignment, trainee, started
        self.plan, self.folder = plan, folder = assignment.plan, assignment.folder
        self.settings = s = plan.record.settings  # Its budget may grow.
        self._checkpoints = Checkpoints(folder.checkpoint_folder)
        self.marks, self.keeper = Bookmarks(), Keeper(s.keep)
        self.unscored: Unscored | None = None
        self._last_model: Model | None = None  # Once the run has left the axis.
        resuming = self._checkpoints.state_file.exists()
        log_sizes, self._resume_note = self._restore() if resuming else ({}, None)
        if not resuming:
            trainee.begin(plan.start)
        self.logs = Logs(folder.path, log_sizes, plan.record.figures, plan.record.spaces.tracked)
        self._saved, self.saved_at = self._place() if resuming else None, time.monotonic()
        self._listeners: list[Listener] = [
            partial(events.to_logs, self.logs),
            self._save_a_new_policy,
            events.ToDisplay(assignment.display, bool(s.eval_every)),
        ]

    @property
    def steps(self) -> int:
        return self.trainee.clock.steps

    @property
    def seconds(self) -> float:
        return round(self.marks.seconds + time.monotonic() - self._started, 3)

    @property
    def is_over(self) -> bool:
        return self.steps >= self.settings.steps or self.marks.stopped_early

    @property
    def may_grow(self) -> bool:
        s = self.settings
        return s.steps <= self.steps < s.steps_cap and not self.marks.stopped_early

    @property
    def has_checkpoint(self) -> bool:
        return self._saved is not None

    @property
    def has_moved(self) -> bool:
        """Since the last checkpoint."""
        return self._saved != self._place()

    @property
    def model(self) -> Model:
        return self._last_model or self.trainee.model

    def policy_of(self, model: Model) -> Policy:
        return Policy(model, self.plan.conditions)

    def kept_policy(self) -> Policy:
        return self.policy_of(self.keeper.model or self.model)

    def open(self, stack: ExitStack) -> None:
        folder, marks, assignment = self.folder, self.marks, self._assignment
        if not self.has_checkpoint and has_rows(folder.path, "training"):
            logs = filter(Path.exists, log_files(folder.path).values())
            aside = set_aside(logs, folder.path / "earlier-logs")
            self._note(
                "The run was killed before its first checkpoint, and began again. Its earlier "
                f"logs are in {aside.name}."
            )
        with writing(folder.result_file):
            folder.result_file.unlink(missing_ok=True)
        if assignment.lifts_early_stop and marks.stopped_early:
            marks.stopped_early = False
            self._checkpoints.amend(history=asdict(marks) | asdict(self.keeper.facts))
        folder.write_record(self.plan.record)
        self.logs.sizes()
        if self.keeper.model is not None:
            self.kept_policy().save(folder.policy_file)
        if self._resume_note and not self.is_over:
            self._note(f"Resumed at step {self.steps:,}. {self._resume_note}")
        marks.notes += [text for text in self.plan.warnings if text not in marks.notes]
        if self.settings.tensorboard:
            writer = import_extra("tensorboardX", "tensorboard").SummaryWriter
            board = writer(str(folder.path / "tensorboard"), purge_step=self.steps + 1)
            self._listeners.append(partial(events.to_tensorboard, stack.enter_context(board)))
        if assignment.callback:
            self._listeners.append(partial(events.to_callback, assignment.callback))

    def emit(self, event: Event) -> None:
        for listener in self._listeners:
            if listener(event):
                self.marks.stopped_early = True

    def save(self, replay: bool = True) -> None:
        trainee, due, (kept, kept_facts) = self.trainee, self.unscored, self.keeper.saved()
        history = asdict(replace(self.marks, seconds=self.seconds)) | kept_facts
        facts = {"history": history, "log_sizes": self.logs.sizes(), "unscored": due and due[1:]}
        if self._last_model:  # Training's part is saved, and its place on the axis is gone.
            self._checkpoints.amend(kept, **facts)
        else:
            arrays, trained = trainee.saved()
            arrays |= kept | to_named(due and due.model, "unscored.")
            rows = trainee.replay if replay and not self.settings.offline else None
            self._checkpoints.save(arrays, trained | facts, rows)
        self.kept_policy().save(self.folder.policy_file)
        self._saved, self.saved_at = self._place(), time.monotonic()

    def end_checkpoints(self) -> None:
        """Training's state is unsound, so a new policy must no longer save it."""
        self._listeners.remove(self._save_a_new_policy)

    def save_scores(self) -> None:
        """Add the later evaluations and their policy to the last checkpoint's training."""
        if self.has_checkpoint:
            (kept, kept_facts), stored = self.keeper.saved(), self._checkpoints.facts()
            history = stored["history"] | kept_facts | {"evaluated_step": self.marks.evaluated_step}
            sizes = stored["log_sizes"] | {"evaluations": self.logs.sizes()["evaluations"]}
            self._checkpoints.amend(kept, history=history, log_sizes=sizes, unscored=None)
        self.kept_policy().save(self.folder.policy_file)

    def leave_the_axis(self) -> None:
        """Save training's part for the last time. Another thread may then take the ledger over."""
        self.save(replay=self.settings.keep_replay)
        self._last_model = self.trainee.model

    def _note(self, note: str) -> None:
        self.marks.notes.append(note)
        self.emit(Noted(note))

    def _place(self) -> tuple[int, ...]:
        """Two checkpoints of one place are the same."""
        marks, is_scoring = self.marks, self.unscored is not None
        return self.trainee.clock.rounds, marks.logged_step, marks.evaluated_step, is_scoring

    def _save_a_new_policy(self, event: Event) -> None:
        if isinstance(event, Evaluated) and self.keeper.facts.policy_step == event.step:
            self.save(replay=self.settings.keep_replay or not self.is_over or self.may_grow)

    def _restore(self) -> tuple[dict[str, int], str | None]:
        trainee, piece = self.trainee, self.settings.round_length
        arrays, facts, has_replay = self._checkpoints.restore(trainee.replay, piece)
        with reading(self._checkpoints.state_file):
            self.marks = Bookmarks(**{x.name: facts["history"][x.name] for x in fields(Bookmarks)})
            trainee.restore(arrays, facts)
            self.keeper.restore(arrays, facts["history"], trainee.model)
            if moment := facts.get("unscored"):
                self.unscored = Unscored(from_named(trainee.model, arrays, "unscored."), *moment)
        return facts["log_sizes"], trainee.continue_episodes(arrays, has_replay)

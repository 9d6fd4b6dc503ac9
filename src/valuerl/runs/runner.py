"""What one run does between rounds: its logs, evaluations and checkpoints, and its ending.

Any error saves the last good state, and only more learning replaces it. The policy's file is
written just after a checkpoint that holds it, so that a resume never takes a policy back.

With a sideline, evaluations and the ending are played there while the rounds go on.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path

import jax

from valuerl.agents.models import Model
from valuerl.evaluation.playing import MOST_SLOTS, Evaluator
from valuerl.evaluation.scores import Evaluation
from valuerl.evaluation.verdict import confirms, judge_run, wins_play_off
from valuerl.imports import import_extra
from valuerl.networks.pytree import from_named, to_named
from valuerl.policy import Policy
from valuerl.runs import budget, events
from valuerl.runs.assignments import Assignment
from valuerl.runs.comparing import comparisons
from valuerl.runs.events import Evaluated, Event, Listener, Measured, Noted, Stepped
from valuerl.runs.keeper import Keeper
from valuerl.runs.sideline import Sideline, Unscored, has_sideline
from valuerl.seeds import Stream
from valuerl.storage.checkpoint import Checkpoints
from valuerl.storage.files import reading, set_aside, write_json, writing
from valuerl.storage.logs import Logs, has_rows, log_files, logged_returns, tracked_columns
from valuerl.training.logged import MixingTrainee, OfflineTrainee
from valuerl.training.tally import Totals
from valuerl.training.trainee import Trainee
from valuerl.training.trainer import Trainer

LEAST_SELECTION_STEPS = 200


@dataclass
class Bookmarks:
    """What the runner itself must remember across a resume."""

    seconds: float = 0.0
    logged_step: int = 0
    evaluated_step: int = 0
    stopped_early: bool = False
    notes: list[str] = field(default_factory=list)


class Runner:
    def __init__(
        self,
        assignment: Assignment,
        trainer: Trainer,
        place: int,
        poll: Callable[[], None],
        stack: ExitStack,
    ) -> None:
        """Nothing on disk changes before `open`."""
        self._started, self._assignment, self._poll = time.monotonic(), assignment, poll
        self._stack = stack
        self._plan, self._folder = plan, folder = assignment.plan, assignment.folder
        self._settings = s = plan.record.settings
        kind = OfflineTrainee if s.offline else MixingTrainee
        make = partial(kind, plan.log) if plan.log else Trainee
        self.trainee: Trainee = make(trainer, place, plan.algorithm, plan.source, stack)
        self._checkpoints, self._keeper = Checkpoints(folder.checkpoint_folder), Keeper(s.keep)
        self._sideline = Sideline(poll) if has_sideline(assignment, trainer.axis.size) else None
        self._marks, self._evaluator = Bookmarks(), self._new_evaluator()
        self._unscored: Unscored | None = None
        self._last_model: Model | None = None  # Once the run has left the axis.
        resuming = self._checkpoints.state_file.exists()
        log_sizes, self._resume_note = self._restore() if resuming else ({}, None)
        if not resuming:
            self.trainee.begin(plan.start)
        self._logs = Logs(folder.path, log_sizes, plan.record.figures, plan.record.spaces.tracked)
        self._saved, self._saved_at = self._place() if resuming else None, time.monotonic()
        self._listeners: list[Listener] = [
            partial(events.to_logs, self._logs),
            self._save_a_new_policy,
            events.ToDisplay(assignment.display, bool(s.eval_every)),
        ]

    @property
    def steps(self) -> int:
        return self.trainee.clock.steps

    def open(self) -> None:
        self._poll()
        folder, marks, assignment = self._folder, self._marks, self._assignment
        if self._saved is None and has_rows(folder.path, "training"):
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
            self._checkpoints.amend(history=asdict(marks) | asdict(self._keeper.facts))
        folder.write_record(self._plan.record)
        self._logs.sizes()
        if self._keeper.model is not None:
            self._policy().save(folder.policy_file)
        if self._resume_note and not self._is_over():
            self._note(f"Resumed at step {self.steps:,}. {self._resume_note}")
        marks.notes += [text for text in self._plan.warnings if text not in marks.notes]
        if self._settings.tensorboard:
            writer = import_extra("tensorboardX", "tensorboard").SummaryWriter
            board = writer(str(folder.path / "tensorboard"), purge_step=self.steps + 1)
            board = self._stack.enter_context(board)
            self._listeners.append(partial(events.to_tensorboard, board))
        if assignment.callback:
            self._listeners.append(partial(events.to_callback, assignment.callback))
        if self._unscored and self._evaluator:
            self._score(self._evaluator, self._unscored)
        if self._plan.start and self._evaluator and self._settings.eval_every:
            self._evaluate(self._evaluator)  # So that no later checkpoint is kept if it is worse.

    def wants_a_round(self) -> bool:
        """Do all that has fallen due. If the run is over, `wait` for its ending."""
        s, sideline = self._settings, self._sideline
        if not s.overlap:
            self.trainee.settle()  # Acting would wait for it anyway, and not for this run alone.
        if sideline and (sideline.is_done or self._is_over()):
            self._await_score()
        moved = self.steps and self._saved != self._place()
        if moved and time.monotonic() - self._saved_at >= s.checkpoint_seconds:
            self._save()
        if self._is_due(self._marks.logged_step, s.log_every):
            self._measure()
        if sideline and self._is_over() and not self._may_grow():
            self._save(replay=s.keep_replay)
            self._last_model = self.trainee.model
            sideline.start(self._evaluate_or_end)
            return False
        self._evaluate_or_end()
        self._poll()  # A signal that came while the run finished still stops its caller.
        return not self._is_over()

    def wait(self) -> None:
        if self._sideline:
            self._sideline.result()
            self._poll()

    def count_round(self) -> None:
        episodes = self.trainee.count()
        self._emit(Stepped(self.steps, self._settings.steps, episodes))

    def salvage(self, error: BaseException) -> None:
        """Save what an error or a signal has left."""
        trainee, folder = self.trainee, self._folder
        if folder.result_file.exists():
            return
        with suppress(Exception):  # `is_whole` tells of it.
            trainee.settle()
        if not trainee.is_whole:
            # Weights on the brink of diverging are no gain on a checkpoint's, but beat having none.
            if trainee.older_model_has_learned and not folder.policy_file.exists():
                self._policy_of(trainee.older_model).save(folder.policy_file)
        elif self._place() != self._saved and self._is_worth_saving(error):
            self._save()

    def _evaluate_or_end(self) -> None:
        s, evaluator = self._settings, self._evaluator
        if evaluator and s.eval_every and self._is_due(self._marks.evaluated_step, s.eval_every):
            self._evaluate(evaluator)
        if self._may_grow() and self._deserves_more():
            self._grow()
        if self._is_over():
            self._finish()

    def _is_worth_saving(self, error: BaseException) -> bool:
        """An error in the first steps is a false start, which leaves its folder free."""
        stopped = isinstance(error, KeyboardInterrupt)
        begun = self._saved or self.trainee.clock.updates or self._marks.logged_step
        return bool(self.steps and (stopped or begun))

    def _new_evaluator(self) -> Evaluator | None:
        s, source, algorithm = self._settings, self._plan.eval_source, self._plan.algorithm
        if not source or not (s.eval_every or s.final_episodes or algorithm.has_members):
            self._sideline = None
            return None
        slots, workers = (1, 0) if source.instance else (s.eval_episodes, s.env_workers)
        pool = source.episode_pool(min(slots, MOST_SLOTS), algorithm.spaces, workers)
        self._stack.enter_context(closing(pool))
        if self._sideline:  # It stops before its pool closes.
            self._stack.enter_context(closing(self._sideline))
        return Evaluator(pool, source.protocol, getattr(self._sideline, "poll", self._poll))

    def _emit(self, event: Event) -> None:
        for listener in self._listeners:
            if listener(event):
                self._marks.stopped_early = True

    def _note(self, note: str) -> None:
        self._marks.notes.append(note)
        self._emit(Noted(note))

    def _place(self) -> tuple[int, ...]:
        """How far the run has come. Two checkpoints of one place are the same."""
        marks, is_scoring = self._marks, self._unscored is not None
        return self.trainee.clock.rounds, marks.logged_step, marks.evaluated_step, is_scoring

    def _is_over(self) -> bool:
        return self.steps >= self._settings.steps or self._marks.stopped_early

    def _may_grow(self) -> bool:
        s = self._settings
        return s.steps <= self.steps < s.steps_cap and not self._marks.stopped_early

    def _deserves_more(self) -> bool:
        curves = (logged_returns(self._folder.path, log) for log in ("evaluations", "episodes"))
        return budget.deserves_more(self._settings, *curves)

    def _grow(self) -> None:
        self._save()  # First, or a resume could take the steps before this by the new schedules.
        self._settings = self.trainee.settings = budget.doubled(self._settings)
        self._folder.write_record(self._plan.record.model_copy(update={"settings": self._settings}))

    def _is_due(self, last: int, period: int) -> bool:
        period = self._at_least_a_round(period)
        return self.steps // period > last // period or (self._is_over() and self.steps > last)

    def _moment(self, period: int) -> tuple[int, int, float]:
        """The step, the step that it stands for, and the time so far."""
        end, period = self._settings.steps, self._at_least_a_round(period)
        scheduled = end if self.steps >= end else self.steps // period * period
        return self.steps, scheduled, self._seconds()

    def _at_least_a_round(self, period: int) -> int:
        """A multiple of the period that no round can pass twice."""
        return period * math.ceil(self._settings.round_length * self._settings.num_envs / period)

    def _seconds(self) -> float:
        return round(self._marks.seconds + time.monotonic() - self._started, 3)

    def _measure(self) -> None:
        model, clock, record = self.trainee.model, self.trainee.clock, self._plan.record
        totals, clock.totals = clock.totals, Totals()
        alpha = math.nan if model.log_alpha is None else float(jax.device_get(model).alpha)
        own = record.figures, tracked_columns(record.spaces.tracked)
        means = totals.means(record.spaces.actions.kind == "discrete", alpha, *own)
        self._marks.logged_step = self.steps
        moment = self._moment(self._settings.log_every)
        self._emit(Measured(*moment, clock.updates, totals.episodes, means))

    def _evaluate(self, evaluator: Evaluator) -> None:
        self._await_score()
        model = self._last_model or self.trainee.model
        self._score(evaluator, Unscored(model, *self._moment(self._settings.eval_every)))

    def _score(self, evaluator: Evaluator, due: Unscored) -> None:
        if self._sideline and not self._is_over():
            self._unscored, self._marks.evaluated_step = due, due.step
            self._sideline.start(self._play, evaluator, due.model)
            return
        s, (member, policy, result) = self._settings, self._play(evaluator, due.model)
        if s.stop_score is not None and result.mean_return >= s.stop_score:
            episodes = max(s.eval_episodes, s.final_episodes)
            self._marks.stopped_early = confirms(evaluator, policy, s.stop_score, episodes, s.seed)
        due = due if self._unscored else due._replace(seconds=self._seconds())
        self._record(due, member, policy, result)

    def _await_score(self) -> None:
        if self._sideline and self._unscored:
            self._record(self._unscored, *self._sideline.result())

    def _play(self, evaluator: Evaluator, model: Model) -> tuple[int, Policy, Evaluation]:
        """Every evaluation plays the same episodes, so that luck picks no checkpoint."""
        s = self._settings
        member, policy = evaluator.best_member(self._policy_of(model), s.eval_episodes, s.seed)
        result = evaluator.evaluate(policy, s.eval_episodes, s.seed, Stream.EVALUATION)
        return member, policy, result

    def _record(self, due: Unscored, member: int, policy: Policy, result: Evaluation) -> None:
        self._unscored, self._marks.evaluated_step = None, due.step
        if self._marks.stopped_early or self._keeper.prefers(result.returns):
            self._keeper.keep(policy.model, due.step, member, result.returns)
        self._emit(Evaluated(due.step, due.scheduled_step, due.seconds, member, result))

    def _save_a_new_policy(self, event: Event) -> None:
        if isinstance(event, Evaluated) and self._keeper.facts.policy_step == event.step:
            self._save(replay=self._settings.keep_replay or not self._is_over() or self._may_grow())

    def _finish(self) -> None:
        s, marks, evaluator, keeper = self._settings, self._marks, self._evaluator, self._keeper
        if self.steps > marks.logged_step:
            self._measure()
        if not s.eval_every:
            self._keep_the_last()
        self._save(replay=s.keep_replay)  # The episodes to come may fail, or never end.
        last_won = False
        if evaluator and s.keep == "recent" and keeper.facts.policy_step != self.steps:
            last_won = self._reconsider(evaluator)
        final, judgement = None, {}
        if evaluator and s.final_episodes:
            final = evaluator.evaluate(self._policy(), s.final_episodes, s.seed, Stream.FINAL)
            curve = logged_returns(self._folder.path)
            judgement = judge_run(
                evaluator, self._policy(), final, curve, s.seed, self.steps, last_won
            )
        judgement |= comparisons(self._plan, self._policy(), final, self._poll)
        # After the checkpoint, so that a longer run starts this log afresh.
        self._logs.add("final", final.rows() if final else [])
        self._logs.sizes()
        result = {
            "steps": self.steps,
            "updates": self.trainee.clock.updates,
            "wall_seconds": self._seconds(),
            "stopped_early": marks.stopped_early,
            "policy_step": keeper.facts.policy_step,
            "policy_member": keeper.facts.policy_member,
            "final": final and final.to_dict(),
            **judgement,
            **({"offline": True} if s.offline else {}),
            "notes": marks.notes,
        }
        write_json(self._folder.result_file, result)

    def _keep_the_last(self) -> None:
        s, member, policy = self._settings, 0, self._current()
        if self._evaluator:
            # Picking a member should not outlast the training.
            cap = min(s.eval_max_steps, max(LEAST_SELECTION_STEPS, self.steps // 10))
            brief = Policy(policy.model, replace(policy.conditions, eval_max_steps=cap))
            member, policy = self._evaluator.best_member(brief, s.eval_episodes, s.seed)
        self._keeper.keep(policy.model, self.steps, member, [])

    def _reconsider(self, evaluator: Evaluator) -> bool:
        """A few episodes often favour an earlier checkpoint by luck. More decide."""
        s = self._settings
        member, last = evaluator.best_member(self._current(), s.eval_episodes, s.seed)
        if not wins_play_off(evaluator, last, self._policy(), s.eval_episodes, s.seed, self.steps):
            return False
        returns = logged_returns(self._folder.path)[self._marks.evaluated_step]
        self._keeper.keep(last.model, self.steps, member, returns)
        self._save(replay=s.keep_replay)
        return True

    def _policy_of(self, model: Model) -> Policy:
        return Policy(model, self._plan.conditions)

    def _current(self) -> Policy:
        return self._policy_of(self._last_model or self.trainee.model)

    def _policy(self) -> Policy:
        return self._policy_of(self._keeper.model) if self._keeper.model else self._current()

    def _save(self, replay: bool = True) -> None:
        trainee, due, (kept, kept_facts) = self.trainee, self._unscored, self._keeper.saved()
        history = asdict(replace(self._marks, seconds=self._seconds())) | kept_facts
        facts = {"history": history, "log_sizes": self._logs.sizes(), "unscored": due and due[1:]}
        if self._last_model:  # Training's part is saved, and its place on the axis is gone.
            self._checkpoints.amend(kept, **facts)
        else:
            arrays, trained = trainee.saved()
            arrays |= kept | to_named(due and due.model, "unscored.")
            rows = trainee.replay if replay and not self._settings.offline else None
            self._checkpoints.save(arrays, trained | facts, rows)
        self._policy().save(self._folder.policy_file)
        self._saved, self._saved_at = self._place(), time.monotonic()

    def _restore(self) -> tuple[dict[str, int], str | None]:
        trainee, piece = self.trainee, self._settings.round_length
        arrays, facts, has_replay = self._checkpoints.restore(trainee.replay, piece)
        with reading(self._checkpoints.state_file):
            self._marks = Bookmarks(**{x.name: facts["history"][x.name] for x in fields(Bookmarks)})
            trainee.restore(arrays, facts)
            self._keeper.restore(arrays, facts["history"], trainee.model)
            if moment := facts.get("unscored"):
                self._unscored = Unscored(from_named(trainee.model, arrays, "unscored."), *moment)
        return facts["log_sizes"], trainee.continue_episodes(arrays, has_replay)

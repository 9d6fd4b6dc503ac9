"""What falls due between a run's rounds: a checkpoint, a row of the log, an evaluation, its end.

Any error saves the last good state, and only more learning replaces it. With a sideline,
evaluations and the ending are played there while the rounds go on.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

import jax

from valuerl.runs import budget
from valuerl.runs.assignments import Assignment
from valuerl.runs.ending import finish
from valuerl.runs.events import Measured, Stepped
from valuerl.runs.ledger import Ledger
from valuerl.runs.scorer import Scorer, evaluator_for
from valuerl.runs.sideline import Sideline, has_sideline
from valuerl.storage.logs import logged_returns, tracked_columns
from valuerl.training.logged import MixingTrainee, OfflineTrainee
from valuerl.training.tally import Totals
from valuerl.training.trainee import Trainee
from valuerl.training.trainer import Trainer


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
        started, plan, self._poll, self._stack = time.monotonic(), assignment.plan, poll, stack
        kind = OfflineTrainee if plan.record.settings.offline else MixingTrainee
        make = partial(kind, plan.log) if plan.log else Trainee
        self.trainee: Trainee = make(trainer, place, plan.algorithm, plan.source, stack)
        sideline = Sideline(poll) if has_sideline(assignment, trainer.axis.size) else None
        self._evaluator = evaluator_for(plan, sideline.poll if sideline else poll, stack)
        self._sideline = sideline if self._evaluator else None
        if self._sideline:  # It stops before the evaluator's pool closes.
            stack.enter_context(closing(self._sideline))
        self._ledger = Ledger(assignment, self.trainee, started)
        self._scorer = self._evaluator and Scorer(self._ledger, self._evaluator, self._sideline)

    @property
    def steps(self) -> int:
        return self._ledger.steps

    def open(self) -> None:
        self._poll()
        self._ledger.open(self._stack)
        if self._scorer:
            self._scorer.open()

    def wants_a_round(self) -> bool:
        """Do all that has fallen due. If the run is over, `wait` for its ending."""
        ledger, s, sideline = self._ledger, self._ledger.settings, self._sideline
        if not s.overlap:
            self.trainee.settle()  # Acting would wait for it anyway, and not for this run alone.
        if self._scorer and sideline and (sideline.is_done or ledger.is_over):
            self._scorer.collect()
        moved = self.steps and ledger.has_moved
        if moved and time.monotonic() - ledger.saved_at >= s.checkpoint_seconds:
            ledger.save()
        if self._is_due(ledger.marks.logged_step, s.log_every):
            self._measure()
        if sideline and ledger.is_over and not ledger.may_grow:
            ledger.leave_the_axis()
            sideline.start(self._evaluate_or_end)
            return False
        self._evaluate_or_end()
        self._poll()  # A signal that came while the run finished still stops its caller.
        return not ledger.is_over

    def wait(self) -> None:
        if self._sideline:
            self._sideline.result()
            self._poll()

    def count_round(self) -> None:
        episodes = self.trainee.count()
        self._ledger.emit(Stepped(self.steps, self._ledger.settings.steps, episodes))

    def salvage(self, error: BaseException) -> None:
        """Save what an error or a signal has left."""
        trainee, ledger, folder = self.trainee, self._ledger, self._ledger.folder
        if folder.result_file.exists():
            return
        with suppress(Exception):  # `is_whole` tells of it.
            trainee.settle()
        if not trainee.is_whole:
            if self._scorer:
                self._scorer.salvage()
            # Weights on the brink of diverging are no gain on a checkpoint's, but beat having none.
            if trainee.older_model_has_learned and not folder.policy_file.exists():
                ledger.policy_of(trainee.older_model).save(folder.policy_file)
        elif ledger.has_moved and self._is_worth_saving(error):
            ledger.save()

    def _is_worth_saving(self, error: BaseException) -> bool:
        """An error in the first steps is a false start, which leaves its folder free."""
        ledger, stopped = self._ledger, isinstance(error, KeyboardInterrupt)
        begun = ledger.has_checkpoint or self.trainee.clock.updates or ledger.marks.logged_step
        return bool(self.steps and (stopped or begun))

    def _evaluate_or_end(self) -> None:
        ledger, period = self._ledger, self._ledger.settings.eval_every
        if self._scorer and period and self._is_due(ledger.marks.evaluated_step, period):
            self._scorer.evaluate(self._scheduled_step(period))
        if ledger.may_grow and self._deserves_more():
            self._grow()
        if ledger.is_over:
            if self.steps > ledger.marks.logged_step:
                self._measure()
            finish(ledger, self._evaluator, self._poll)

    def _deserves_more(self) -> bool:
        folder = self._ledger.folder.path
        curves = (logged_returns(folder, log) for log in ("evaluations", "episodes"))
        return budget.deserves_more(self._ledger.settings, *curves)

    def _grow(self) -> None:
        ledger = self._ledger
        ledger.save()  # First, or a resume could take the steps before this by the new schedules.
        ledger.settings = self.trainee.settings = s = budget.doubled(ledger.settings)
        ledger.folder.write_record(ledger.plan.record.model_copy(update={"settings": s}))

    def _measure(self) -> None:
        ledger, model, clock = self._ledger, self.trainee.model, self.trainee.clock
        record, totals, clock.totals = ledger.plan.record, clock.totals, Totals()
        alpha = math.nan if model.log_alpha is None else float(jax.device_get(model).alpha)
        own = record.figures, tracked_columns(record.spaces.tracked)
        means = totals.means(record.spaces.actions.kind == "discrete", alpha, *own)
        ledger.marks.logged_step = self.steps
        moment = self.steps, self._scheduled_step(ledger.settings.log_every), ledger.seconds
        ledger.emit(Measured(*moment, clock.updates, totals.episodes, means))

    def _is_due(self, last: int, period: int) -> bool:
        if self._ledger.is_over:
            return self.steps > last
        s, step = self._ledger.settings, self._scheduled_step(period)
        # A step within a round of the end is left out, since some seeds would pass both at once.
        return last < step <= s.steps - s.round_length * s.num_envs

    def _scheduled_step(self, period: int) -> int:
        """The one that this step stands for, which is the same for every seed."""
        end, period = self._ledger.settings.steps, self._at_least_a_round(period)
        return end if self.steps >= end else self.steps // period * period

    def _at_least_a_round(self, period: int) -> int:
        """A multiple of the period that no round can pass twice."""
        s = self._ledger.settings
        return period * math.ceil(s.round_length * s.num_envs / period)

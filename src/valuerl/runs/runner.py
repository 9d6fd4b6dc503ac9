"""A run from start to finish: rounds, and the logs, evaluations and checkpoints between them."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from valuerl.agents.models import Model
from valuerl.imports import import_extra
from valuerl.networks.pytree import from_named, to_named
from valuerl.runs.checkpoint import Checkpoints
from valuerl.runs.evaluation import Evaluation
from valuerl.runs.evaluator import MOST_SLOTS, Evaluator
from valuerl.runs.folder import RunFolder
from valuerl.runs.interrupts import Interrupted, deferred_interrupts
from valuerl.runs.logs import COLUMNS, Logs
from valuerl.runs.plan import Plan
from valuerl.runs.policy import Policy
from valuerl.runs.progress import Display
from valuerl.runs.storage import write_json
from valuerl.seeds import Stream
from valuerl.training.tally import Totals
from valuerl.training.trainer import Trainer

Callback = Callable[[Evaluation], bool | None]


@dataclass
class History:
    """What the runner itself must remember across a resume."""

    seconds: float = 0.0
    logged_step: int = 0
    evaluated_step: int = 0
    stopped_early: bool = False
    policy_step: int | None = None
    policy_member: int = 0
    policy_score: float | None = None
    notes: list[str] = field(default_factory=list)


class Runner:
    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        display: Display,
        callback: Callback | None,
        stack: ExitStack,
    ) -> None:
        self._started = time.monotonic()
        self._plan, self._folder, self._display, self._callback = plan, folder, display, callback
        self._settings = s = plan.record.settings
        self._poll = stack.enter_context(deferred_interrupts())
        self._trainer = Trainer(plan.agent, plan.source, stack)
        self._checkpoints = Checkpoints(folder.checkpoint_folder)
        self._history, self._status = History(), ""
        self._kept: Model | None = None
        self._evaluator: Evaluator | None = None
        if (source := plan.eval_source) and (s.eval_every or s.final_episodes or s.members > 1):
            slots = 1 if source.instance else min(s.eval_episodes, MOST_SLOTS)
            pool = source.episode_pool(
                slots, plan.record.spaces, 0 if source.instance else s.env_workers
            )
            self._evaluator = Evaluator(
                stack.enter_context(closing(pool)), source.protocol, self._poll
            )
        log_sizes = self._restore() if self._checkpoints.state_file.exists() else {}
        # Nothing on disk has changed up to here.
        self._logs = Logs(folder.path, log_sizes)
        self._board: Any = None
        if s.tensorboard:
            writer = import_extra("tensorboardX", "tensorboard").SummaryWriter
            board = writer(str(folder.path / "tensorboard"), purge_step=self.steps + 1)
            self._board = stack.enter_context(board)

    @property
    def steps(self) -> int:
        return self._trainer.clock.steps

    def lift_early_stop(self) -> None:
        if self._history.stopped_early:
            self._history.stopped_early = False
            self._checkpoints.amend(history=asdict(self._history))

    def run(self) -> None:
        s, history = self._settings, self._history
        if self._kept is not None:
            self._policy().save(self._folder.policy_file)
        saved_at = time.monotonic()
        try:
            while True:
                if self._is_due(history.logged_step, s.log_every):
                    self._log()
                if (
                    self._evaluator
                    and s.eval_every
                    and self._is_due(history.evaluated_step, s.eval_every)
                ):
                    self._evaluate(self._evaluator)
                if self._is_over():
                    self._finish()
                    break
                self._poll()
                self._logs.add("episodes", self._trainer.round())
                self._display.update(self.steps, s.steps, self._status)
                if time.monotonic() - saved_at >= s.checkpoint_seconds:
                    self._save()
                    saved_at = time.monotonic()
        except Interrupted:
            if self.steps:
                self._save()
            raise
        self._poll()  # A signal that came while the run finished still stops its caller.

    def _is_over(self) -> bool:
        return self.steps >= self._settings.steps or self._history.stopped_early

    def _is_due(self, last: int, period: int) -> bool:
        period = self._at_least_a_round(period)
        return self.steps // period > last // period or (self._is_over() and self.steps > last)

    def _scheduled(self, period: int) -> int:
        """The step that this moment stands for. It is the same for every seed."""
        budget, period = self._settings.steps, self._at_least_a_round(period)
        return budget if self.steps >= budget else self.steps // period * period

    def _at_least_a_round(self, period: int) -> int:
        """A multiple of the period that no round can pass twice."""
        return period * math.ceil(self._settings.round_length * self._settings.num_envs / period)

    def _seconds(self) -> float:
        return self._history.seconds + time.monotonic() - self._started

    def _log(self) -> None:
        self._trainer.settle()
        clock, model = self._trainer.clock, self._trainer.state.model
        t, clock.totals = clock.totals, Totals()
        sums = [
            (t.score, t.episodes),
            (t.clipped_score, t.episodes),
            (t.loss, t.updates),
            (t.q, t.updates),
            (t.entropy, t.steps),
            (t.greedy, t.steps if model.architecture.family != "sac" else 0),
        ]
        means = [total / count if count else math.nan for total, count in sums]
        means.append(math.nan if model.log_alpha is None else math.exp(model.log_alpha))
        scheduled = self._scheduled(self._settings.log_every)
        self._logs.add("training", [(self.steps, scheduled, clock.updates, t.episodes, *means)])
        self._logs.add("timing", [(self.steps, round(self._seconds(), 3))])
        self._logs.flush()
        self._history.logged_step = self.steps
        self._plot("training", dict(zip(COLUMNS["training"].split()[4:], means, strict=True)))
        if t.episodes and not self._settings.eval_every:
            self._status = f"training return {means[0]:,.4g}"

    def _evaluate(self, evaluator: Evaluator) -> None:
        s, history = self._settings, self._history
        # Every evaluation plays the same episodes, so that luck doesn't pick the best checkpoint.
        member, policy = evaluator.best_member(self._current(), s.eval_episodes, s.seed)
        result = evaluator.evaluate(policy, s.eval_episodes, s.seed, Stream.EVALUATION)
        score, scheduled = result.mean_return, self._scheduled(s.eval_every)
        history.evaluated_step = self.steps
        self._logs.add("evaluations", [(self.steps, scheduled, member, *r) for r in result.rows()])
        self._logs.add("timing", [(self.steps, round(self._seconds(), 3))])
        self._logs.flush()
        if s.keep == "last" or history.policy_score is None or score >= history.policy_score:
            self._keep(policy, member, score)
        self._status = f"score {score:,.4g}"
        self._plot("evaluation", {"return": score, "q_bias": result.q_bias})
        stop = self._callback and self._callback(replace(result, step=self.steps))
        history.stopped_early = bool(stop) or (s.stop_score is not None and score >= s.stop_score)

    def _keep(self, policy: Policy, member: int, score: float | None) -> None:
        history, self._kept = self._history, policy.model
        history.policy_step, history.policy_member, history.policy_score = self.steps, member, score
        policy.save(self._folder.policy_file)

    def _finish(self) -> None:
        s, history, evaluator = self._settings, self._history, self._evaluator
        if self.steps > history.logged_step:
            self._log()
        if not s.eval_every:
            member, policy = 0, self._current()
            if evaluator:
                member, policy = evaluator.best_member(policy, s.eval_episodes, s.seed)
            self._keep(policy, member, None)
        final = None
        if evaluator and s.final_episodes:
            final = evaluator.evaluate(self._policy(), s.final_episodes, s.seed, Stream.FINAL)
        self._save(replay=s.keep_replay)
        # After the checkpoint, so that a longer run starts this log afresh.
        self._logs.add("final", final.rows() if final else [])
        self._logs.sizes()
        result = {
            "steps": self.steps,
            "updates": self._trainer.clock.updates,
            "wall_seconds": round(self._seconds(), 3),
            "stopped_early": history.stopped_early,
            "policy_step": history.policy_step,
            "policy_member": history.policy_member,
            "final": final and final.to_dict(),
            "notes": history.notes,
        }
        write_json(self._folder.result_file, result)

    def _current(self) -> Policy:
        self._trainer.settle()
        return Policy(self._trainer.state.model, self._plan.conditions)

    def _policy(self) -> Policy:
        return self._current() if self._kept is None else Policy(self._kept, self._plan.conditions)

    def _save(self, replay: bool = True) -> None:
        self._trainer.settle()
        history = asdict(replace(self._history, seconds=self._seconds()))
        facts = {"history": history, "log_sizes": self._logs.sizes()}
        self._checkpoints.save(self._trainer, to_named(self._kept, "kept."), facts, replay)
        if self._kept is None:
            self._policy().save(self._folder.policy_file)

    def _restore(self) -> dict[str, int]:
        arrays, facts, notes = self._checkpoints.restore(self._trainer)
        self._history = History(**facts["history"])
        model = self._trainer.state.model
        if self._history.policy_score is not None:
            self._kept = from_named(model if model.actor else model.member(0), arrays, "kept.")
        for note in notes:
            self._history.notes.append(f"Resumed at step {self.steps:,}. {note}")
            self._display.say(self._history.notes[-1])
        return facts["log_sizes"]

    def _plot(self, group: str, values: dict[str, float | None]) -> None:
        for name, value in values.items():
            if self._board and value is not None and not math.isnan(value):
                self._board.add_scalar(f"{group}/{name}", value, self.steps)

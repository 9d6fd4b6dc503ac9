"""A run from start to finish: rounds, and the logs, evaluations and checkpoints between them.

Any error saves the last good state, and only more learning replaces it. The policy's file is
written just after a checkpoint that holds it, so that a resume never takes a policy back.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import jax

from valuerl.agents.models import Model
from valuerl.evaluation.playing import MOST_SLOTS, Evaluator
from valuerl.evaluation.scores import Evaluation
from valuerl.evaluation.verdict import is_clearly_worse, judge_run, wins_play_off
from valuerl.imports import import_extra
from valuerl.interrupts import Aborted, deferred_interrupts
from valuerl.networks.pytree import from_named, to_named
from valuerl.policy import Policy
from valuerl.runs.plan import Plan
from valuerl.runs.progress import Display
from valuerl.runs.salvage import WatchedTrainer
from valuerl.seeds import Stream
from valuerl.storage.checkpoint import Checkpoints
from valuerl.storage.files import set_aside, write_json, writing
from valuerl.storage.folder import RunFolder
from valuerl.storage.logs import COLUMNS, Logs, evaluation_returns, has_rows, log_files
from valuerl.training.tally import Totals

Callback = Callable[[Evaluation], bool | None]
LEAST_SELECTION_STEPS = 200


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
    policy_returns: list[float] = field(default_factory=list)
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
        self._trainer = WatchedTrainer(plan.agent, plan.source, stack)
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
        self._resume_notes: list[str] = []
        resuming = self._checkpoints.state_file.exists()
        self._logs = Logs(folder.path, self._restore() if resuming else {})
        self._saved, self._saved_at = self._place() if resuming else None, time.monotonic()
        self._board: Any = None
        self._stack = stack

    @property
    def steps(self) -> int:
        return self._trainer.clock.steps

    def run(self, lift_early_stop: bool = False) -> None:
        """Nothing on disk changes before this."""
        self._poll()
        self._open(lift_early_stop)
        try:
            self._train()
            self._finish()
        except Aborted:
            raise
        except BaseException as error:
            try:
                self._salvage(error)
            except Exception as failure:
                error.add_note(f"Saving the run failed too: {failure}")
            raise
        self._poll()  # A signal that came while the run finished still stops its caller.

    def _open(self, lift_early_stop: bool) -> None:
        folder, history = self._folder, self._history
        if self._saved is None and has_rows(folder.path, "training"):
            logs = filter(Path.exists, log_files(folder.path).values())
            aside = set_aside(logs, folder.path / "earlier-logs")
            self._note(
                "The run was killed before its first checkpoint, and began again. Its earlier "
                f"logs are in {aside.name}."
            )
        with writing(folder.result_file):
            folder.result_file.unlink(missing_ok=True)
        if lift_early_stop and history.stopped_early:
            history.stopped_early = False
            self._checkpoints.amend(history=asdict(history))
        folder.write_record(self._plan.record)
        self._logs.sizes()
        if self._kept is not None:
            self._policy().save(folder.policy_file)
        for note in [] if self._is_over() else self._resume_notes:
            self._note(f"Resumed at step {self.steps:,}. {note}")
        history.notes += [text for text in self._plan.warnings if text not in history.notes]
        if self._settings.tensorboard:
            writer = import_extra("tensorboardX", "tensorboard").SummaryWriter
            board = writer(str(folder.path / "tensorboard"), purge_step=self.steps + 1)
            self._board = self._stack.enter_context(board)

    def _train(self) -> None:
        s, history, evaluator = self._settings, self._history, self._evaluator
        while True:
            if self._is_due(history.logged_step, s.log_every):
                self._log()
            if evaluator and s.eval_every and self._is_due(history.evaluated_step, s.eval_every):
                self._evaluate(evaluator)
            if self._is_over():
                return
            self._poll()
            self._logs.add("episodes", self._trainer.round())
            self._display.update(self.steps, s.steps, self._status)
            if time.monotonic() - self._saved_at >= s.checkpoint_seconds:
                self._save()

    def _salvage(self, error: BaseException) -> None:
        """Save what an error or a signal has left."""
        trainer, folder = self._trainer, self._folder
        with suppress(Exception):  # `is_whole` tells of it.
            trainer.settle()
        if not trainer.is_whole:
            # Weights on the brink of diverging are no gain on a checkpoint's, but beat having none.
            if trainer.has_learned and not folder.policy_file.exists():
                Policy(trainer.older_model, self._plan.conditions).save(folder.policy_file)
        elif self._place() != self._saved and self._is_worth_saving(error):
            self._save()

    def _is_worth_saving(self, error: BaseException) -> bool:
        """An error in the first steps is a false start, which leaves its folder free."""
        stopped = isinstance(error, KeyboardInterrupt)
        begun = self._saved or self._trainer.clock.updates or self._history.logged_step
        return bool(self.steps and (stopped or begun))

    def _place(self) -> tuple[int, int, int]:
        """How far the run has come. Two checkpoints of one place are the same."""
        return self._trainer.clock.rounds, self._history.logged_step, self._history.evaluated_step

    def _note(self, note: str) -> None:
        self._history.notes.append(note)
        self._display.say(note)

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
        means.append(math.nan if model.log_alpha is None else float(jax.device_get(model).alpha))
        scheduled = self._scheduled(self._settings.log_every)
        self._logs.add("training", [(self.steps, scheduled, clock.updates, t.episodes, *means)])
        self._logs.add("timing", [(self.steps, round(self._seconds(), 3))])
        self._history.logged_step = self.steps
        self._logs.flush()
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
        history.stopped_early = s.stop_score is not None and score >= s.stop_score
        if self._replaces_the_policy(result):
            self._keep(policy, member, score)
            history.policy_returns = result.returns
            self._save(replay=s.keep_replay or not self._is_over())
        self._logs.flush()
        self._status = f"score {score:,.4g}"
        self._plot("evaluation", {"return": score, "q_bias": result.q_bias})
        if self._callback and self._callback(replace(result, step=self.steps)):
            history.stopped_early = True

    def _replaces_the_policy(self, result: Evaluation) -> bool:
        keep, kept = self._settings.keep, self._history
        if keep == "last" or kept.policy_score is None:
            return True
        if keep == "recent":
            return not is_clearly_worse(result.returns, kept.policy_returns)
        return result.mean_return >= kept.policy_score

    def _keep(self, policy: Policy, member: int, score: float | None) -> None:
        history, self._kept = self._history, policy.model
        history.policy_step, history.policy_member, history.policy_score = self.steps, member, score

    def _finish(self) -> None:
        s, history, evaluator = self._settings, self._history, self._evaluator
        if self.steps > history.logged_step:
            self._log()
        if not s.eval_every:
            member, policy = 0, self._current()
            if evaluator:
                # Picking a member should not outlast the training.
                cap = min(s.eval_max_steps, max(LEAST_SELECTION_STEPS, self.steps // 10))
                brief = Policy(policy.model, replace(policy.conditions, eval_max_steps=cap))
                member, brief = evaluator.best_member(brief, s.eval_episodes, s.seed)
                policy = Policy(brief.model, policy.conditions)
            self._keep(policy, member, None)
        self._save(replay=s.keep_replay)  # The episodes to come may fail, or never end.
        last_won = False
        if evaluator and s.keep == "recent" and history.policy_step != self.steps:
            self._reconsider(evaluator)
            last_won = history.policy_step == self.steps
        final, judgement = None, {}
        if evaluator and s.final_episodes:
            final = evaluator.evaluate(self._policy(), s.final_episodes, s.seed, Stream.FINAL)
            curve = evaluation_returns(self._folder.path)
            judgement = judge_run(
                evaluator, self._policy(), final, curve, s.seed, self.steps, last_won
            )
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
            **judgement,
            "notes": history.notes,
        }
        write_json(self._folder.result_file, result)

    def _reconsider(self, evaluator: Evaluator) -> None:
        """A few episodes often favour an earlier checkpoint by luck. More decide."""
        s, history = self._settings, self._history
        member, last = evaluator.best_member(self._current(), s.eval_episodes, s.seed)
        if wins_play_off(evaluator, last, self._policy(), s.eval_episodes, s.seed, self.steps):
            history.policy_returns = evaluation_returns(self._folder.path)[history.evaluated_step]
            self._keep(last, member, fmean(history.policy_returns))
            self._save(replay=s.keep_replay)

    def _current(self) -> Policy:
        self._trainer.settle()
        return Policy(self._trainer.state.model, self._plan.conditions)

    def _policy(self) -> Policy:
        return self._current() if self._kept is None else Policy(self._kept, self._plan.conditions)

    def _save(self, replay: bool = True) -> None:
        self._trainer.settle()
        history = asdict(replace(self._history, seconds=self._seconds()))
        facts = {"history": history, "log_sizes": self._logs.sizes()}
        episodes, kept = self._trainer.episodes_under_way(), to_named(self._kept, "kept.")
        self._checkpoints.save(self._trainer, episodes, kept, facts, replay)
        self._policy().save(self._folder.policy_file)
        self._saved, self._saved_at = self._place(), time.monotonic()

    def _restore(self) -> dict[str, int]:
        arrays, facts, self._resume_notes = self._checkpoints.restore(self._trainer)
        self._history = History(**facts["history"])
        model = self._trainer.state.model
        if self._history.policy_score is not None:
            self._kept = from_named(model if model.actor else model.member(0), arrays, "kept.")
        return facts["log_sizes"]

    def _plot(self, group: str, values: dict[str, float | None]) -> None:
        for name, value in values.items():
            if self._board and value is not None and not math.isnan(value):
                self._board.add_scalar(f"{group}/{name}", value, self.steps)

"""A run's evaluations during training, which decide the policy that it keeps."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from valuerl.agents.models import Model
from valuerl.evaluation.playing import Evaluator
from valuerl.evaluation.scores import Evaluation
from valuerl.evaluation.verdict import confirms
from valuerl.policy import Policy
from valuerl.runs.events import Evaluated
from valuerl.runs.ledger import Ledger, Unscored
from valuerl.runs.plan import Plan
from valuerl.runs.sideline import Sideline
from valuerl.seeds import Stream


def evaluator_for(plan: Plan, poll: Callable[[], None], stack: ExitStack) -> Evaluator | None:
    s, source, algorithm = plan.record.settings, plan.eval_source, plan.algorithm
    if not source or not (s.eval_every or s.final_episodes or algorithm.has_members):
        return None
    slots, workers = plan.eval_slots_and_workers
    pool = source.episode_pool(slots, algorithm.spaces, workers)
    return Evaluator(stack.enter_context(closing(pool)), source.protocol, poll)


class Scorer:
    """With a sideline, an evaluation is played there, and counts once it is collected."""

    def __init__(self, ledger: Ledger, evaluator: Evaluator, sideline: Sideline | None) -> None:
        self._ledger, self._evaluator, self._sideline = ledger, evaluator, sideline

    def open(self) -> None:
        ledger = self._ledger
        if ledger.unscored:
            self._score(ledger.unscored)
        if ledger.plan.start and ledger.settings.eval_every:
            self.evaluate(0)  # So that no later checkpoint is kept if it is worse.

    def evaluate(self, scheduled_step: int) -> None:
        self.collect()
        ledger = self._ledger
        self._score(Unscored(ledger.model, ledger.steps, scheduled_step, ledger.seconds))

    def collect(self) -> None:
        """Wait for the evaluation that is under way, if one is."""
        if self._sideline and self._ledger.unscored:
            self._record(self._ledger.unscored, *self._sideline.result())

    def salvage(self) -> None:
        """Training has broken. A pause would have finished and saved the evaluation before that."""
        ledger = self._ledger
        if not self._sideline or (ledger.unscored and not self._sideline.succeeds()):
            return
        ledger.end_checkpoints()
        self.collect()
        if ledger.keeper.model is not None:
            ledger.save_scores()

    def _score(self, due: Unscored) -> None:
        ledger, marks = self._ledger, self._ledger.marks
        if self._sideline and not ledger.is_over:
            ledger.unscored, marks.evaluated_step = due, due.step
            self._sideline.start(self._play, due.model)
            return
        s, (member, policy, result) = ledger.settings, self._play(due.model)
        if s.stop_score is not None and result.mean_return >= s.stop_score:
            episodes = max(s.eval_episodes, s.final_episodes)
            marks.stopped_early = confirms(self._evaluator, policy, s.stop_score, episodes, s.seed)
        due = due if ledger.unscored else due._replace(seconds=ledger.seconds)
        self._record(due, member, policy, result)

    def _play(self, model: Model) -> tuple[int, Policy, Evaluation]:
        """Every evaluation plays the same episodes, so that luck picks no checkpoint."""
        s, evaluator, whole = self._ledger.settings, self._evaluator, self._ledger.policy_of(model)
        member, policy = evaluator.best_member(whole, s.eval_episodes, s.seed)
        result = evaluator.evaluate(policy, s.eval_episodes, s.seed, Stream.EVALUATION)
        return member, policy, result

    def _record(self, due: Unscored, member: int, policy: Policy, result: Evaluation) -> None:
        ledger = self._ledger
        ledger.unscored, ledger.marks.evaluated_step = None, due.step
        if ledger.marks.stopped_early or ledger.keeper.prefers(result.returns):
            ledger.keeper.keep(policy.model, due.step, member, result.returns)
        ledger.emit(Evaluated(due.step, due.scheduled_step, due.seconds, member, result))

"""What a finished run's policy is set against: its baseline, and the behaviour in its log."""

from collections.abc import Callable
from functools import partial
from typing import Any

from valuerl.evaluation.baselines import Baseline, find_baseline, on_logged_states
from valuerl.evaluation.estimate import estimate
from valuerl.evaluation.scores import Evaluation
from valuerl.imports import reference_of
from valuerl.policy import Policy
from valuerl.runs.plan import Plan
from valuerl.seeds import Stream


def comparisons(
    plan: Plan, policy: Policy, final: Evaluation | None, poll: Callable[[], None]
) -> dict[str, Any]:
    """The entries of result.json."""
    s, source, entries = plan.record.settings, plan.eval_source, {}
    if plan.holdout:
        act = partial(on_logged_states, find_baseline(plan.baseline or "random"), s.seed)
        baseline = (reference_of(plan.baseline), act) if plan.baseline else None
        entries["estimate"] = estimate(policy, plan.holdout, baseline)
    if plan.baseline and final and source:
        scores = Baseline.of(plan.baseline, policy.spaces, plan.conditions).evaluate(
            source, *plan.eval_slots_and_workers, s.final_episodes, s.seed, Stream.FINAL, poll
        )
        entries["baseline"] = final.against(scores)
    return entries

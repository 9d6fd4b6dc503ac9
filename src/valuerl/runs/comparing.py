"""What a finished run's policy is set against: its baseline, and the behaviour in its log."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from valuerl import behaviors
from valuerl.arrays import Array
from valuerl.data.log import Log
from valuerl.envs.steering import by_function
from valuerl.evaluation.baselines import Baseline, find_baseline
from valuerl.evaluation.estimate import Unsupported, estimate
from valuerl.evaluation.playing import MOST_SLOTS
from valuerl.evaluation.scores import Evaluation
from valuerl.imports import reference_of
from valuerl.policy import Policy
from valuerl.runs.plan import Plan
from valuerl.seeds import Stream, generator
from valuerl.spaces.nesting import nested
from valuerl.spaces.numbers import Misfit


def comparisons(
    plan: Plan, policy: Policy, final: Evaluation | None, poll: Callable[[], None]
) -> dict[str, Any]:
    """The entries of result.json."""
    s, source, entries = plan.record.settings, plan.eval_source, {}
    if plan.holdout:
        act = partial(_on_logged_states, find_baseline(plan.baseline or "random"), s.seed)
        baseline = (reference_of(plan.baseline), act) if plan.baseline else None
        entries["estimate"] = estimate(policy, plan.holdout, baseline)
    if plan.baseline and final and source:
        slots, workers = (1, 0) if source.instance else (s.eval_episodes, s.env_workers)
        scores = Baseline.of(plan.baseline, policy.spaces, plan.conditions).evaluate(
            source, min(slots, MOST_SLOTS), workers, s.final_episodes, s.seed, Stream.FINAL, poll
        )
        entries["baseline"] = final.against(scores)
    return entries


def _on_logged_states(function: Any, seed: int, log: Log) -> Array:
    """A baseline's action in each row, as an agent would give it."""
    spaces, (observation, mask, *_) = log.spaces, log.steps
    if function is None:
        return behaviors.at_random(spaces.actions, mask, len(log), generator(seed, Stream.FINAL))
    act, terms = by_function(function)(), spaces.terms
    actions: Any = spaces.actions
    masks = [None] * len(log) if mask is None else mask
    rows = zip(*map(np.copy, spaces.real(observation)), masks, strict=True)
    answers = [act(nested(spaces.leaves, seen), 0.0, legal) for *seen, legal in rows]
    try:
        given = (terms.action(x) if terms else x for x in answers)
        action = actions.from_env(np.concatenate([actions.flattened(x, 1) for x in given]))
    except Misfit as misfit:
        raise Unsupported(f"its {misfit}") from None
    return action

"""What the bars beside the game say."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Shaped

from valuerl.data.flat import arrays_in
from valuerl.evaluation.baselines import Baseline
from valuerl.imports import short_name
from valuerl.policy import Episode, Policy
from valuerl.spaces.actions import Actions, DiscreteActions, choices_of
from valuerl.spaces.described import Step
from valuerl.spaces.nesting import nested

EnvActions = Shaped[np.ndarray, "1 ..."]

MOST_BARS = 18
SHORTEST_BAR = 0.05
SPAN_KEPT = 0.98  # For each frame. The scale narrows slowly, so that the bars don't flicker.


class Bar(NamedTuple):
    label: str
    value: str
    start: float  # This and `end` are shares of the full length.
    end: float
    state: Literal["chosen", "legal", "illegal"]


class Chart(NamedTuple):
    title: str
    bars: list[Bar]


def charter(
    policy: Policy, names: Sequence[str], env: Any = None
) -> Callable[[Step, EnvActions], Chart]:
    """A function from a state and the action taken in it, each a batch of one, to their chart.

    For a policy with memory, call it at every step.
    """
    if isinstance(policy, Baseline):
        return partial(_action_taken, policy, names, env)
    actions, episode = policy.spaces.actions, policy.start()
    is_joint = isinstance(actions, DiscreteActions) and not actions.factored
    bars = _ValueBars(policy.spaces.choices, names) if is_joint else partial(_parts, actions)

    def chart(now: Step, action: EnvActions) -> Chart:
        nonlocal episode
        episode = policy.start() if now.first[0] else episode
        observation = nested(policy.spaces.leaves, policy.spaces.real(now.observation))
        episode.act(observation, now.reward, action_mask=now.mask)
        episode.took(actions.structured(action))
        return bars(episode, now, action)

    return chart


class _ValueBars:
    """The best legal action fills its bar. From zero, all bars would look alike."""

    def __init__(self, actions: DiscreteActions, names: Sequence[str]) -> None:
        self._actions = actions
        labels = names if len(names) == actions.size else actions.env_actions.tolist()
        self._labels = [str(label) for label in labels]
        self._span = 0.0

    def __call__(self, episode: Episode, now: Step, action: EnvActions) -> Chart:
        actions = self._actions
        q = episode.q_values().ravel().astype(float)
        allowed = actions.legal(now.mask)
        legal = np.ones(actions.size, bool) if allowed is None else allowed[0]
        chosen = (actions.env_actions == action).reshape(actions.size, -1).all(1)
        shown = np.sort(np.lexsort((-q, ~legal, ~chosen))[:MOST_BARS])
        gaps = q[legal].max() - q
        self._span = max(self._span * SPAN_KEPT, gaps[shown][legal[shown]].max())
        lengths = 1 - (1 - SHORTEST_BAR) * gaps / (self._span or 1)
        bars = [
            Bar(self._labels[i], _number(q[i]), 0, lengths[i], "chosen" if chosen[i] else "legal")
            if legal[i]
            else Bar(self._labels[i], "illegal", 0, 0, "illegal")
            for i in shown
        ]
        some = f", best {MOST_BARS} of {actions.size:,}" if actions.size > MOST_BARS else ""
        return Chart(f"Q-values{some}", bars)


def _action_taken(
    baseline: Baseline, names: Sequence[str], env: Any, now: Step, action: EnvActions
) -> Chart:
    """A baseline has no values to show."""
    taken = env.action if baseline.begin else baseline.spaces.actions.unbatch(action)[0]
    if isinstance(taken, int) and len(names) == baseline.spaces.actions.size:
        labels = [names[taken - env.action_space.start]]
    else:
        labels = [f"{x:.4g}" for _, array in arrays_in(env.action_space, taken) for x in array.flat]
    bars = [Bar(label, "", 0, 1, "chosen") for label in labels[:MOST_BARS]]
    return Chart(f"Action of {short_name(baseline.name)}", bars)


def _parts(actions: Any, episode: Episode, now: Step, action: EnvActions) -> Chart:
    """An amount's bar runs from the middle of its range, and a choice's from its first."""
    values = action.ravel()
    spans: list[Any] = []
    if choices := choices_of(actions):
        shares = (values[: len(choices.sizes)] - choices.starts + 1) / choices.sizes
        spans += [(f"{x:.0f}", 0, share) for x, share in zip(values, shares, strict=False)]
    if actions.kind != "discrete":
        amounts = values[len(spans) :]
        (places,) = (actions.amounts.from_env(amounts) + 1) / 2
        spans += [(_number(x), *sorted((at, 0.5))) for x, at in zip(amounts, places, strict=True)]
    labelled = zip(_labels(actions, len(spans)), spans[:MOST_BARS], strict=False)
    bars = [Bar(label, text, start, end, "chosen") for label, (text, start, end) in labelled]
    if actions.kind == "discrete":
        q = episode.q_values()[0]
        gaps = actions.features(actions.from_env(action))[0] @ (q.max() - q)
        value = q.max() - gaps
    else:
        value = episode.q_values(actions.structured(action)).item()
    some = f", first {MOST_BARS} of {len(spans):,}" if len(spans) > MOST_BARS else ""
    return Chart(f"Q-value {_number(value)}{some}", bars)


def _labels(actions: Actions, count: int) -> list[str]:
    if not actions.nest:
        return [f"action {i}" for i in range(count)]
    return [
        ".".join(map(str, field.path + index))
        for field in sorted(actions.nest.fields, key=lambda field: field.is_box)
        for index in np.ndindex(field.space.shape if np.prod(field.space.shape) != 1 else ())
    ]


def _number(value: float) -> str:
    return f"{value:.{2 if abs(value) >= 10 else 3}f}" if abs(value) < 10_000 else f"{value:.2e}"

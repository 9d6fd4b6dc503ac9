"""What the bars beside the game say."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Shaped

from valuerl.policy import Policy
from valuerl.shipping.nesting import nested
from valuerl.spaces.actions import BoxActions, DiscreteActions
from valuerl.spaces.described import Step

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


def charter(policy: Policy, names: Sequence[str]) -> Callable[[Step, EnvActions], Chart]:
    """A function from a state and the action taken in it, each a batch of one, to their chart."""
    actions = policy.spaces.actions
    if isinstance(actions, BoxActions):
        return partial(_components, policy, actions)
    return _ValueBars(policy, actions, names)


class _ValueBars:
    """The best legal action fills its bar. From zero, all bars would look alike."""

    def __init__(self, policy: Policy, actions: DiscreteActions, names: Sequence[str]) -> None:
        self._policy, self._actions = policy, actions
        labels = names if len(names) == actions.size else actions.env_actions.tolist()
        self._labels = [str(label) for label in labels]
        self._span = 0.0

    def __call__(self, now: Step, action: EnvActions) -> Chart:
        actions = self._actions
        q = self._policy.q_values(_observation(self._policy, now)).ravel().astype(float)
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


def _components(policy: Policy, actions: BoxActions, now: Step, action: EnvActions) -> Chart:
    """Each bar runs from the middle of its component's range."""
    (places,) = (actions.from_env(action) + 1) / 2
    bars = [
        Bar(f"action {i}", _number(value), min(place, 0.5), max(place, 0.5), "chosen")
        for i, value, place in zip(range(MOST_BARS), action.flat, places, strict=False)
    ]
    q = policy.q_values(_observation(policy, now), action).item()
    some = f", first {MOST_BARS} of {actions.size:,}" if actions.size > MOST_BARS else ""
    return Chart(f"Q-value {_number(q)}{some}", bars)


def _observation(policy: Policy, now: Step) -> Any:
    return nested(policy.spaces.leaves, policy.spaces.real(now.observation))


def _number(value: float) -> str:
    return f"{value:.{2 if abs(value) >= 10 else 3}f}" if abs(value) < 10_000 else f"{value:.2e}"

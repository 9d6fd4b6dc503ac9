"""The spaces that a table implies, where no environment gives them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from valuerl.data.flat import Column
from valuerl.spaces.action_spaces import describe_actions
from valuerl.spaces.described import Spaces
from valuerl.spaces.observations import describe_observations
from valuerl.spaces.origins import with_origin
from valuerl.spaces.terms import Choice, Terms

MOST_CHOICES = 32  # A column of more distinct numbers is an amount.
Distinct = Sequence[Choice]  # Of one column, in order.


def inferred_spaces(
    observation: dict[str, Column], actions: dict[str, Distinct], kind: str | None, flags: int
) -> Spaces:
    """`flags` counts the columns of the mask."""
    if flags and [*actions] == [""]:  # The mask also tells of the choices that were never made.
        actions = {"": range(flags)} if {*actions[""]} <= {*range(flags)} else actions
        kind = kind or "discrete"
    readings = np.stack([x[np.linspace(0, len(x) - 1, 9, dtype=int)] for x in observation.values()])
    (leaf,) = describe_observations(spaces.Box(-np.inf, np.inf, (len(observation),), np.float64))
    leaf = with_origin(leaf, list(readings.T))
    leaf = leaf if leaf.origin else replace(leaf, dtype="float32")
    is_choice = {part: _is_choice(values, kind) for part, values in actions.items()}
    # Numbers that count up by one need no translating, and so fit an environment as they are.
    choices = {part: tuple(x) for part, x in actions.items() if is_choice[part] and not _counts(x)}
    is_array = [*actions] == [str(i) for i in range(len(actions))]
    has_words = any(isinstance(x[0], str) for x in actions.values())
    space: spaces.Space
    if is_array and not has_words and not all(is_choice.values()):
        space, choices = _amounts([*actions.values()], (len(actions),)), {}
    elif is_array and not choices:
        sizes, starts = zip(*((len(x), x[0]) for x in actions.values()), strict=True)
        space = spaces.MultiDiscrete([*sizes], start=[*starts])
    else:
        parts: dict[str, spaces.Space] = {
            part: spaces.Discrete(len(x), start=0 if part in choices else int(x[0]))
            if is_choice[part]
            else _amounts([x], ())
            for part, x in actions.items()
        }
        space = parts[""] if "" in parts else spaces.Dict([*parts.items()])
    terms = Terms(tuple(observation), tuple(choices.items()))
    return Spaces((leaf,), describe_actions(space, bool(flags)), terms=terms)


def _is_choice(values: Distinct, kind: str | None) -> bool:
    is_few = len(values) <= MOST_CHOICES if kind is None else kind == "discrete"
    return is_few or isinstance(values[0], str)


def _counts(values: Distinct) -> bool:
    return isinstance(values[0], int) and values[-1] == values[0] + len(values) - 1


def _amounts(columns: list[Distinct], shape: tuple[int, ...]) -> spaces.Box:
    is_whole = all(isinstance(x[0], int) for x in columns)
    low, high = (np.reshape([x[end] for x in columns], shape) for end in (0, -1))
    return spaces.Box(low, high, shape, np.int64 if is_whole else np.float64)

"""Observations and actions as columns of numbers, under the names that `record` gives them."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain, repeat
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Int, Shaped

from valuerl.errors import UsageError
from valuerl.figures import counted
from valuerl.spaces.actions import Actions, choices_of
from valuerl.spaces.described import Spaces
from valuerl.spaces.nests import Path, fields_of
from valuerl.spaces.observations import Leaf
from valuerl.spaces.terms import Choice, folded

Column = Shaped[np.ndarray, " rows"]


def names_of(whole: str, path: Sequence[str | int], shape: tuple[int, ...]) -> list[str]:
    """Such as `observation.arm.0`."""
    name = ".".join([whole, *map(str, path)])
    return [f"{name}.{i}" for i in range(math.prod(shape))] if shape else [name]


def observation_names(leaves: Sequence[Leaf]) -> list[str]:
    return [name for leaf in leaves for name in names_of("observation", leaf.path, leaf.shape)]


def arrays_in(space: spaces.Space, action: Any) -> Iterator[tuple[Path, np.ndarray]]:
    """Each array of an action or of a batch, with the keys that lead to it."""
    for field in fields_of(space):
        yield field.path, np.asarray(reduce(getitem, field.path, action))


def action_names(actions: Any) -> list[str]:
    """In the space's own order, which all columns of an action here have."""
    fields = [(x.path, x.space.shape) for x in actions.nest.fields] if actions.nest else None
    return [
        name for field in fields or [((), actions.shape)] for name in names_of("action", *field)
    ]


def ranges(actions: Any) -> list[tuple[float, float, bool]]:
    """Each column's bounds, and whether it is a choice."""
    choices, found = choices_of(actions), []
    if choices:
        found += [(a, a + n - 1, True) for a, n in zip(choices.starts, choices.sizes, strict=True)]
    if actions.kind != "discrete":
        found += zip(actions.amounts.low, actions.amounts.high, repeat(False))
    return [found[i] for i in np.argsort(_choices_first(actions))]


def choices_by_column(own: Spaces) -> dict[str, Sequence[Choice]]:
    """For each column that is a choice, its values as a table holds them, in a mask's order."""
    words = dict(own.terms.choices) if own.terms else {}
    columns = zip(action_names(own.actions), ranges(own.actions), strict=True)
    return {
        name: words.get(name.partition(".")[2]) or range(int(low), int(high) + 1)
        for name, (low, high, is_choice) in columns
        if is_choice
    }


def places_of(columns: Sequence[str], leaves: Sequence[Leaf]) -> list[int]:
    """Of a policy's columns among the numbers of an environment's observation."""
    ordered = in_order("The policy's table", [*columns], observation_names(leaves), "observation")
    return [ordered.index(name) for name in columns]


def mismatch(own: Spaces, other: Spaces) -> str | None:
    """As `Spaces.mismatch`, and also where a table's terms would need translating."""
    if (reason := own.mismatch(other)) or own.terms is None:
        return reason
    if own.terms.choices:
        return "its actions are a table's words or numbers, and not the environment's"
    places = places_of(own.terms.columns, other.leaves)
    return None if places == sorted(places) else "its table has the columns in another order"


def outside(actions: Actions, columns: Sequence[Column]) -> Iterator[tuple[Column, str]]:
    """For each column, the rows that the space doesn't hold, and what it does hold."""
    for x, (low, high, is_choice) in zip(columns, ranges(actions), strict=True):
        if is_choice:
            yield (x < low) | (x > high) | (x % 1 != 0), f"a whole number from {low} to {high}"
        else:
            slack = 1e-6 * max(abs(low), abs(high))  # A bound of 0.4 is another one in float32.
            yield ~((low - slack <= x) & (x <= high + slack)), f"from {low:g} to {high:g}"


def as_agents_act(actions: Actions, columns: Sequence[Column]) -> Shaped[np.ndarray, "rows ..."]:
    return actions.from_env(np.stack([columns[i] for i in _choices_first(actions)], -1))


def as_envs_take(actions: Any, numbers: Sequence[Any]) -> Any:
    """One action, from a number for each column."""
    if not actions.nest:
        return numbers
    sizes = [math.prod(field.space.shape) for field in actions.nest.fields]
    return actions.nest.built(np.split(np.array(numbers), np.cumsum(sizes[:-1], dtype=int)))


def _choices_first(actions: Any) -> Int[np.ndarray, " columns"]:
    if not actions.nest:
        return np.arange(math.prod(actions.shape))
    is_box = [x.is_box for x in actions.nest.fields for _ in range(math.prod(x.space.shape))]
    return np.argsort(is_box, kind="stable")


def in_order(table: str, names: list[str], wanted: Sequence[str], whole: str) -> list[str]:
    """By name if the table has these names, and else as they stand in it."""
    if len(names) != len(wanted):
        raise UsageError(
            f"The {whole} needs {counted(len(wanted), 'column')}, and {table} has "
            f"{len(names):,} for it: {', '.join(x or whole for x in names[:12])}. The settings "
            "columns and ignore say which are which."
        )

    def bare(name: str) -> str:
        return folded(name).removeprefix(f"{whole}.")

    own = dict(chain(*(((bare(x), x), (f"{bare(x)}.0", x)) for x in names)))
    found = [own[bare(name)] for name in wanted if bare(name) in own]
    if 0 < len(found) < len(wanted):
        missing = next(name for name in wanted if bare(name) not in own)
        raise UsageError(f"{table} has some of the {whole}'s names, and lacks {missing!r}.")
    return found or names

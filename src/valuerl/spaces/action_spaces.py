"""From a Gymnasium action space to its description, within the limits."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from valuerl.errors import UsageError
from valuerl.spaces.actions import Actions, BoxActions, DiscreteActions, MixedActions, parts_of
from valuerl.spaces.nests import Field, Nest, fields_of
from valuerl.spaces.portable import as_text

MOST_JOINT = 4096  # Combinations that can have a value each, and so choices in one part.
MOST_PARTS = 256
MOST_PADDED = 65_536  # The parts, times the choices of the largest.
ENDLESS = 1e18  # As sys.maxsize, and the largest float32 or float64.
DISCRETE = spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def describe_actions(space: spaces.Space, masked: bool) -> Actions:
    fields = list(fields_of(space))
    for field in fields:
        _check(field)
    if not any(np.prod(field.space.shape) for field in fields):
        raise UsageError(f"The action space {space} is empty.")
    discrete, boxes = ([f.space for f in fields if f.is_box == box] for box in (False, True))
    if fields[0].space is space:
        # Discrete takes any integer, and LunarLander overflows on unsigned ones.
        dtype = "int64" if isinstance(space, spaces.Discrete) else str(space.dtype)
        plain = _amounts(boxes) if boxes else _choices(discrete, masked)
        plain = replace(plain, whole=()) if isinstance(plain, BoxActions) else plain
        return replace(plain, shape=space.shape or (), dtype=dtype)
    nest = Nest(as_text(space))
    if not discrete:
        return replace(_amounts(boxes), nest=nest)
    choices = replace(_choices(discrete, masked), nest=nest)
    return MixedActions(choices, _amounts(boxes), nest=nest) if boxes else choices


def with_choices(actions: Actions, **changes: Any) -> Actions:
    """With these changes to the discrete parts, if there are any."""
    if isinstance(actions, MixedActions):
        return replace(actions, choices=replace(actions.choices, **changes))
    return replace(actions, **changes) if isinstance(actions, DiscreteActions) else actions


def _choices(discrete: list[Any], masked: bool) -> DiscreteActions:
    count = sum(int(np.prod(space.shape)) for space in discrete)
    if count > MOST_PARTS:
        raise UsageError(f"The action has {count:,} discrete parts, and the limit is {MOST_PARTS}.")
    sizes, starts = (sum(each, ()) for each in zip(*map(parts_of, discrete), strict=True))
    if (largest := max(sizes)) > (most := min(MOST_JOINT, MOST_PADDED // count)):
        among = f" among {count} parts" if most < MOST_JOINT else ""
        raise UsageError(
            f"The action has a part with {largest:,} choices, and the limit is {most:,}{among}. "
            "Split it into smaller parts, or use a Box."
        )
    actions = DiscreteActions(sizes, starts, (count,), masked)
    return replace(actions, factored=actions.combinations > MOST_JOINT)


def _amounts(boxes: list[Any]) -> BoxActions:
    low, high = (
        tuple(float(x) for box in boxes for x in getattr(box, side).flat)
        for side in ("low", "high")
    )
    whole = tuple(box.dtype.kind != "f" for box in boxes for _ in box.low.flat)
    return BoxActions(low, high, (len(low),), "float64", whole=whole if any(whole) else ())


def _check(field: Field) -> None:
    space, place = field.space, f" That is action{field.name}." if field.path else ""
    if isinstance(space, DISCRETE):
        return
    if not field.is_box:
        raise UsageError(
            f"Actions of type {type(space).__name__} are not supported. Use Discrete, "
            "MultiDiscrete, MultiBinary or a Box with finite bounds, alone or in a Dict or a Tuple."
            + place
        )
    if not space.is_bounded():
        raise UsageError(f"Box actions need finite bounds, and this space is {space}.{place}")
    widest = max((abs(float(x)) for x in (*space.low.flat, *space.high.flat)), default=0)
    if widest >= _endless(space.low.dtype):
        raise UsageError(
            f"Box actions need finite bounds, and a bound of {widest:.3g} stands for "
            f"infinity. Give the range in which good actions lie.{place}"
        )


def _endless(dtype: np.dtype) -> float:
    """The least bound that only says that there is none. All 256 values of a byte may be meant."""
    if dtype.kind == "f":
        return min(ENDLESS, float(np.finfo(dtype).max))
    return min(ENDLESS, np.iinfo(dtype).max) if dtype.itemsize >= 4 else ENDLESS

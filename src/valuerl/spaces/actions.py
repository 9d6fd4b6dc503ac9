"""Action spaces. Agents see an index, or a vector in [−1, 1]; these convert both ways."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Float, Int, Shaped

from valuerl.arrays import Array
from valuerl.errors import UsageError
from valuerl.spaces.numbers import Misfit, as_numbers
from valuerl.spaces.observations import sizes_and_starts

MAX_ACTIONS = 4096
ENDLESS = 1e18  # As sys.maxsize, and the largest float32 or float64.


@dataclass(frozen=True)
class DiscreteActions:
    """Discrete or MultiDiscrete. An index stands for one combination of the components."""

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...]
    masked: bool = False
    kind: Literal["discrete"] = "discrete"
    dtype: str = "int64"

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @cached_property
    def choices(self) -> Int[np.ndarray, "actions components"]:
        return np.stack(np.unravel_index(np.arange(self.size), self.sizes), -1)

    @cached_property
    def env_actions(self) -> Int[np.ndarray, "actions ..."]:
        return (self.choices + self.starts).reshape(self.size, *self.shape).astype(self.dtype)

    def to_env(self, index: Int[Array, " batch"]) -> Int[Array, "batch ..."]:
        return index.__array_namespace__().asarray(self.env_actions)[index]

    def unbatch(self, actions: Int[np.ndarray, "batch ..."]) -> list[Any]:
        return list(actions) if self.shape else actions.tolist()

    def sample(self, rng: np.random.Generator, mask: Any = None) -> Any:
        """A uniformly random legal action, ready for the environment."""
        legal = None if mask is None else self.legal(self.flat_mask(mask)[None])
        indices = np.arange(self.size) if legal is None else np.flatnonzero(legal)
        return self.unbatch(self.to_env(rng.choice(indices, 1)))[0]

    def flat_mask(self, mask: Any) -> Bool[np.ndarray, " flags"]:
        """A mask as one flag for each choice of each component, however it was given."""
        if isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0]):
            mask = np.concatenate(mask, axis=None)
        given = as_numbers(mask, "the action mask").ravel()
        flags = given.astype(bool)
        if len(flags) != sum(self.sizes):
            raise Misfit(
                f"the action mask has {len(flags)} entries, and the action space needs "
                f"{sum(self.sizes)}: one for each choice of each component"
            )
        if np.count_nonzero(flags != given):
            raise Misfit(
                "an action mask holds only 0 and 1, with 1 for a legal action, and this one holds "
                f"{given[flags != given][0]}. For one that is added to logits, give mask == 0"
            )
        return flags

    def legal(self, mask: Bool[Array, "batch flags"] | None) -> Bool[Array, "batch actions"] | None:
        if mask is None or len(self.sizes) == 1:
            return mask
        return mask[:, self.choices + np.cumsum([0, *self.sizes[:-1]])].all(-1)


@dataclass(frozen=True)
class BoxActions:
    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str
    masked: Literal[False] = False
    kind: Literal["box"] = "box"

    @property
    def size(self) -> int:
        return len(self.low)

    @cached_property
    def bounds(self) -> Float[np.ndarray, "2 1 size"]:
        return np.array([[self.low], [self.high]], np.result_type(self.dtype, np.float32))

    def to_env(self, unit: Float[Array, "batch size"]) -> Shaped[Array, "batch ..."]:
        xp = unit.__array_namespace__()
        low, high = self.bounds
        action = xp.minimum(
            xp.maximum(unit * (high / 2 - low / 2) + (high / 2 + low / 2), low), high
        )
        if np.dtype(self.dtype).kind != "f":
            action = action.round()
        return action.astype(self.dtype).reshape(-1, *self.shape)

    def from_env(self, action: Shaped[Array, "batch ..."]) -> Float[Array, "batch size"]:
        low, high = self.bounds
        radius = np.where(high > low, high / 2 - low / 2, 1)
        return ((action.reshape(-1, self.size) - (high / 2 + low / 2)) / radius).astype(np.float32)

    def unbatch(self, actions: Shaped[np.ndarray, "batch ..."]) -> list[Any]:
        return [actions[row, ...] for row in range(len(actions))]

    def sample(self, rng: np.random.Generator, mask: None = None) -> Any:
        return self.unbatch(self.to_env(rng.uniform(-1, 1, (1, self.size))))[0]


Actions = DiscreteActions | BoxActions


def _endless(dtype: np.dtype) -> float:
    """The least bound that only says that there is none. All 256 values of a byte may be meant."""
    if dtype.kind == "f":
        return min(ENDLESS, float(np.finfo(dtype).max))
    return min(ENDLESS, np.iinfo(dtype).max) if dtype.itemsize >= 4 else ENDLESS


def describe_actions(space: spaces.Space, masked: bool) -> Actions:
    match space:
        case spaces.Discrete() | spaces.MultiDiscrete():
            # Discrete takes any integer, and LunarLander overflows on unsigned ones.
            dtype = "int64" if isinstance(space, spaces.Discrete) else str(space.dtype)
            sizes, starts = sizes_and_starts(space)
            actions = DiscreteActions(sizes, starts, space.shape or (), masked, dtype=dtype)
            if actions.size > MAX_ACTIONS:
                raise UsageError(
                    f"The action space has {actions.size:,} combinations, and the limit is "
                    f"{MAX_ACTIONS:,}. Choose one component a step, or use a Box."
                )
            return actions
        case spaces.Box() if space.is_bounded():
            low, high = (tuple(map(float, bound.flat)) for bound in (space.low, space.high))
            if (widest := max(map(abs, low + high), default=0)) >= _endless(space.low.dtype):
                raise UsageError(
                    f"Box actions need finite bounds, and a bound of {widest:.3g} stands for "
                    "infinity. Give the range in which good actions lie."
                )
            return BoxActions(low, high, space.shape, str(space.dtype))
        case spaces.Box():
            raise UsageError(f"Box actions need finite bounds, and this space is {space}.")
    raise UsageError(
        f"Actions of type {type(space).__name__} are not supported. Use Discrete, a Box with "
        "finite bounds, or MultiDiscrete (MultiBinary(n) is MultiDiscrete([2] * n))."
    )

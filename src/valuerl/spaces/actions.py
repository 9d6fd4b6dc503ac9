"""Action spaces, and the conversions between an agent's actions and an environment's.

An agent's is an index, an index for each part, a vector in [−1, 1], or indices and such a vector.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Float, Int, Shaped

from valuerl.arrays import Array
from valuerl.spaces.nests import Nest, as_rows
from valuerl.spaces.numbers import Misfit, as_numbers
from valuerl.spaces.observations import sizes_and_starts


@dataclass(frozen=True, kw_only=True)
class _Actions:
    """`to_env` gives a batch as one array, which is what pools take."""

    nest: Nest | None = None  # Of a Dict or a Tuple.

    def arrays(self, batch: Shaped[Array, "batch ..."]) -> list[Shaped[Array, "batch ..."]]:
        return self.nest.arrays(batch) if self.nest else [batch]

    def structured(self, batch: Shaped[Array, "batch ..."]) -> Any:
        """As a vector environment takes it."""
        return self.nest.built(self.nest.arrays(batch)) if self.nest else batch

    def sample(self: Any, rng: np.random.Generator, mask: Any = None) -> Any:
        """A uniformly random legal action, ready for the environment."""
        return self.unbatch(self.random(rng, mask))[0]

    def flattened(self: Any, action: Any, count: int) -> Shaped[np.ndarray, "batch columns"]:
        """A user's action, or her batch of them, for `from_env`."""
        if self.nest:
            return self.nest.rows(action, count)
        return as_rows(action, self.shape, count, "action")


@dataclass(frozen=True)
class DiscreteActions(_Actions):
    """Parts with a few choices each. Unless `factored`, one index stands for their combination."""

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...]
    masked: bool = False
    kind: Literal["discrete"] = "discrete"
    dtype: str = "int64"
    factored: bool = False

    @property
    def combinations(self) -> int:
        return math.prod(self.sizes)

    @property
    def size(self) -> int:
        """How many values a network gives."""
        return self.width if self.factored else self.combinations

    @cached_property
    def width(self) -> int:
        """Of a mask, and of `features`: a flag for each choice of each part."""
        return sum(self.sizes)

    @property
    def indices(self) -> int:
        """In one of an agent's actions."""
        return len(self.sizes) if self.factored else 1

    @property
    def q_shape(self) -> tuple[int, ...]:
        """Of one state's Q-values, as users get them."""
        return (self.width,) if self.factored else self.sizes

    def blank(self, *batch: int) -> Int[np.ndarray, "..."]:
        return np.zeros((*batch, len(self.sizes)) if self.factored else batch, np.int32)

    @cached_property
    def choices(self) -> Int[np.ndarray, "actions parts"]:
        return np.stack(np.unravel_index(np.arange(self.combinations), self.sizes), -1)

    @cached_property
    def membership(self) -> Float[np.ndarray, "flags actions"]:
        """Which choices make up each combination, as columns of length 1."""
        return self.features(np.arange(self.combinations)).T * np.float32(len(self.sizes) ** -0.5)

    @cached_property
    def env_actions(self) -> Int[np.ndarray, "actions ..."]:
        return (self.choices + self.starts).reshape(-1, *self.shape).astype(self.dtype)

    def to_env(self, index: Int[Array, "batch ..."]) -> Int[Array, "batch ..."]:
        if self.factored:
            return (index + np.array([self.starts])).astype(self.dtype).reshape(-1, *self.shape)
        return index.__array_namespace__().asarray(self.env_actions)[index]

    def from_env(self, action: Shaped[Array, "batch ..."]) -> Int[Array, "batch ..."]:
        choices = action.reshape(-1, len(self.sizes)) - np.array([self.starts])
        if isinstance(choices, np.ndarray) and (choices % self.sizes // 1 != choices).any():
            raise Misfit("action lies outside its space")
        if not self.factored:
            choices = (choices * (self.combinations // np.cumprod([self.sizes], 1))).sum(1)
        return choices.astype(np.int32)

    def features(self, index: Shaped[Array, "batch ..."]) -> Float[Array, "batch flags"]:
        """1 for each choice that was made."""
        choices = index.astype(np.int32).reshape(-1, self.indices)
        if self.indices < len(self.sizes):
            choices = index.__array_namespace__().asarray(self.choices)[choices[:, 0]]
        part, choice = self._flags
        made = choices if len(self.sizes) == 1 else choices[:, part]
        return (made == choice[None]).astype(np.float32)

    def unbatch(self, actions: Int[np.ndarray, "batch ..."]) -> list[Any]:
        if self.nest:
            return self.nest.unbatch(actions)
        return list(actions) if self.shape else actions.tolist()

    def random(self, rng: np.random.Generator, mask: Any = None) -> Int[np.ndarray, "1 ..."]:
        """Uniform among the legal actions, as `to_env` gives it."""
        legal = self._legal_choices(None if mask is None else self.flat_mask(mask)[None])
        choices = np.where(legal, rng.random(legal.shape), -1).argmax(-1)
        return (choices + self.starts).astype(self.dtype).reshape(1, *self.shape)

    def flat_mask(self, mask: Any) -> Bool[np.ndarray, " flags"]:
        """A mask as one flag for each choice of each part, however it was given."""
        if self.nest and self.nest.is_nested_mask(mask):
            each = [(x, sum(parts_of(f.space)[0]), f.name) for f, x in self.nest.masks(mask)]
            return np.concatenate(
                [np.ones(n, bool) if x is None else _flags(x, n, name) for x, n, name in each]
            )
        return _flags(mask, self.width)

    def legal(self, mask: Bool[Array, "batch flags"] | None) -> Bool[Array, "#batch ..."] | None:
        """For each of the `arranged` values. None if all are."""
        if self.factored:
            return None if mask is None and self._is_even else self._legal_choices(mask)
        if mask is None or len(self.sizes) == 1:
            return mask
        return mask[:, self.choices + self._places[None, :, 0]].all(-1)

    def allows_any(self, mask: Bool[Array, "batch flags"]) -> Bool[Array, " batch"]:
        return mask.any(-1) if len(self.sizes) == 1 else self._legal_choices(mask).any(-1).all(-1)

    def by_part(self, flat: Shaped[Array, "batch flags"]) -> Shaped[Array, "batch parts choices"]:
        """A part with fewer choices than the others repeats its last, which is not `legal`."""
        return flat.reshape(-1, *self._places.shape) if self._is_even else flat[:, self._places]

    def arranged(self, values: Float[Array, "batch size"]) -> Float[Array, "batch ..."]:
        """A network's values, so that those to choose among lie along the last axis."""
        return self.by_part(values) if self.factored else values

    def by_flag(self, padded: Shaped[Array, "batch parts choices"]) -> Shaped[Array, "batch flags"]:
        flat = padded.reshape(-1, self._places.size)
        return flat if self._is_even else flat[:, np.flatnonzero(self._real)]

    def _legal_choices(self, mask: Array | None) -> Bool[Array, "#batch parts choices"]:
        return self._real[None] if mask is None else self.by_part(mask) & self._real[None]

    @cached_property
    def _is_even(self) -> bool:
        return len(set(self.sizes)) == 1

    @cached_property
    def _real(self) -> Bool[np.ndarray, "parts choices"]:
        return np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]

    @cached_property
    def _places(self) -> Int[np.ndarray, "parts choices"]:
        return self._real.cumsum().reshape(self._real.shape) - 1

    @cached_property
    def _flags(self) -> Int[np.ndarray, "2 flags"]:
        """The part and the choice that each stands for."""
        return np.array(self._real.nonzero(), np.int32)


@dataclass(frozen=True)
class BoxActions(_Actions):
    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    dtype: str
    masked: Literal[False] = False
    kind: Literal["box"] = "box"
    whole: tuple[bool, ...] = ()  # Where a nest has integers among its floats.

    @property
    def size(self) -> int:
        return len(self.low)

    @property
    def width(self) -> int:
        return self.size

    @property
    def amounts(self) -> "BoxActions":
        return self

    def blank(self, *batch: int) -> Float[np.ndarray, "..."]:
        return np.zeros((*batch, self.size), np.float32)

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
        elif self.whole:
            action += (action.round() - action) * np.array([self.whole], self.dtype)
        return action.astype(self.dtype).reshape(-1, *self.shape)

    def from_env(self, action: Shaped[Array, "batch ..."]) -> Float[Array, "batch size"]:
        low, high = self.bounds
        radius = np.where(high > low, high / 2 - low / 2, 1)
        return ((action.reshape(-1, self.size) - (high / 2 + low / 2)) / radius).astype(np.float32)

    def features(self, unit: Float[Array, "batch size"]) -> Float[Array, "batch size"]:
        return unit

    def unbatch(self, actions: Shaped[np.ndarray, "batch ..."]) -> list[Any]:
        if self.nest:
            return self.nest.unbatch(actions)
        return [actions[row, ...] for row in range(len(actions))]

    def random(self, rng: np.random.Generator, mask: None = None) -> Shaped[np.ndarray, "1 ..."]:
        return self.to_env(rng.uniform(-1, 1, (1, self.size)))


@dataclass(frozen=True)
class MixedActions(_Actions):
    """An agent's action is one float32 vector: the indices of the choices, then the amounts."""

    choices: DiscreteActions
    amounts: BoxActions
    kind: Literal["mixed"] = "mixed"

    @property
    def masked(self) -> bool:
        return self.choices.masked

    @property
    def size(self) -> int:
        return self.choices.indices + self.amounts.size

    @property
    def width(self) -> int:
        return self.choices.width + self.amounts.size

    def blank(self, *batch: int) -> Float[np.ndarray, "..."]:
        return np.zeros((*batch, self.size), np.float32)

    def joined(self, index: Int[Array, "batch ..."], unit: Array) -> Float[Array, "batch size"]:
        indices = index.reshape(-1, self.choices.indices).astype(np.float32)
        return unit.__array_namespace__().concatenate([indices, unit], 1)

    def split(self, action: Float[Array, "batch size"]) -> tuple[Int[Array, "batch ..."], Array]:
        count = self.choices.indices
        index = action[:, :count] if self.choices.factored else action[:, 0]
        return index.astype(np.int32), action[:, count:]

    def to_env(self, action: Float[Array, "batch size"]) -> Float[Array, "batch columns"]:
        index, unit = self.split(action)
        amounts = self.amounts.to_env(unit)
        choices = self.choices.to_env(index).astype(amounts.dtype)
        return amounts.__array_namespace__().concatenate([choices, amounts], 1)

    def from_env(self, action: Float[Array, "batch columns"]) -> Float[Array, "batch size"]:
        parts = len(self.choices.sizes)
        index = self.choices.from_env(action[:, :parts])
        return self.joined(index, self.amounts.from_env(action[:, parts:]))

    def features(self, action: Float[Array, "batch size"]) -> Float[Array, "batch width"]:
        index, unit = self.split(action)
        return unit.__array_namespace__().concatenate([self.choices.features(index), unit], 1)

    def unbatch(self, actions: Float[np.ndarray, "batch columns"]) -> list[Any]:
        assert self.nest
        return self.nest.unbatch(actions)

    def random(self, rng: np.random.Generator, mask: Any = None) -> Float[np.ndarray, "1 columns"]:
        return np.concatenate([self.choices.random(rng, mask), self.amounts.random(rng)], 1)


Actions = DiscreteActions | BoxActions | MixedActions


def choices_of(actions: Actions) -> Any:
    """The `DiscreteActions` that a mask is about, or None for a Box."""
    if isinstance(actions, MixedActions):
        return actions.choices
    return actions if isinstance(actions, DiscreteActions) else None


def parts_of(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The number of choices in each part of a discrete space, and its first."""
    if isinstance(space, spaces.MultiBinary):
        return (2,) * math.prod(space.shape), (0,) * math.prod(space.shape)
    return sizes_and_starts(space)


def _flags(mask: Any, count: int, place: str = "") -> Bool[np.ndarray, " flags"]:
    if isinstance(mask, tuple | list) and len(mask) and np.ndim(mask[0]):
        mask = np.concatenate(mask, axis=None)
    given = as_numbers(mask, f"the action mask{place}").ravel()
    flags = given.astype(bool)
    if len(flags) != count:
        raise Misfit(
            f"the action mask{place} has {len(flags)} entries, and the action space needs {count}: "
            "one for each choice of each part, and so two for a switch"
        )
    if np.count_nonzero(flags != given):
        raise Misfit(
            "an action mask holds only 0 and 1, with 1 for a legal action, and this one holds "
            f"{given[flags != given][0]}. For one that is added to logits, give mask == 0"
        )
    return flags

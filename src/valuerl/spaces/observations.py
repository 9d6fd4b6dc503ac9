"""An observation space as a flat list of array leaves."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from jaxtyping import Shaped

from valuerl.arrays import Array
from valuerl.errors import UsageError
from valuerl.spaces.numbers import Misfit, as_numbers

MAX_INPUTS = 100_000
SMALLEST_IMAGE = 5


@dataclass(frozen=True)
class Leaf:
    """One array of an observation."""

    path: tuple[str | int, ...]  # The keys and indices that lead to it.
    kind: Literal["vector", "image", "category"]
    shape: tuple[int, ...]
    dtype: str
    scale: float = 1.0  # Divides the values.
    sizes: tuple[int, ...] = ()  # For each category.
    starts: tuple[int, ...] = ()
    channel_axes: tuple[int, ...] = ()  # Of an image.
    stacked: bool = False  # Axis 0 holds the last frames, with zeros before the episode's first.
    origin: tuple[int | float, ...] = ()  # Taken from each value, before it is cut to 32 bits.

    @cached_property
    def name(self) -> str:
        return _name(self.path)

    @cached_property
    def stored_dtype(self) -> np.dtype:
        """The leaf's own dtype, or 32 bits where that is wider: networks compute in float32."""
        if self.kind == "category":
            return np.dtype(np.int32)
        return np.dtype(self.dtype if np.dtype(self.dtype).itemsize < 4 else np.float32)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """What the replay keeps of each step."""
        return self.shape[1:] if self.stacked else self.shape

    @property
    def width(self) -> int:
        """Its number of network inputs."""
        return sum(self.sizes) if self.kind == "category" else math.prod(self.shape)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        height, width = (n for axis, n in enumerate(self.shape) if axis not in self.channel_axes)
        return height, width, self.width // (height * width)

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def given(self, observation: Any, may_be_batch: bool = False) -> Shaped[np.ndarray, "..."]:
        """This leaf of an observation, in its shape and otherwise as the environment gave it."""
        try:
            value = self.pick(observation)
        except (LookupError, TypeError):
            raise Misfit(f"{self.name} is missing") from None
        array = as_numbers(value, self.name)
        if array.shape == self.shape:
            return array
        if array.shape == () and self.shape == (1,):
            return array[None]
        if may_be_batch and array.shape[1:] == self.shape and len(array):
            return array
        raise Misfit(f"{self.name} has shape {array.shape}, and needs {self.shape}")

    def read(self, observation: Any, may_be_batch: bool = False) -> Shaped[np.ndarray, "..."]:
        """This leaf of an observation, as pools and networks hold it. It may be the same array."""
        if (  # As most environments give it, at every step.
            type(observation) is np.ndarray
            and observation.dtype is self._ready_dtype
            and observation.shape == self.shape
        ):
            return observation
        if type(observation) is int and self._is_one_category and abs(observation) < 2**31:
            return np.array(observation, np.int32)
        given = self.given(observation, may_be_batch)
        if given.dtype == self.stored_dtype and not self.origin:
            return given
        if self.stored_dtype.kind == "f":
            return self.stored(given)
        with np.errstate(invalid="ignore") if given.dtype.kind == "f" else nullcontext():
            stored = self.stored(given)
        if np.count_nonzero(stored != given):  # Fractions don't survive in a space of bytes.
            raise Misfit(
                f"{self.name} holds values that are not {self.dtype}, and don't fit its type"
            )
        return stored

    def stored(self, given: Shaped[Array, "..."]) -> Shaped[Array, "..."]:
        if self.origin:
            # Nanosecond stamps are too long even for float64.
            is_whole = given.dtype.kind in "iu" and np.dtype(self.dtype).kind in "iu"
            wide = int if is_whole else float  # 64 bits, or in JAX the most that it allows.
            given = given.astype(wide) - self._origin_for(given).astype(wide)
        return given.astype(self.stored_dtype)

    def real(self, stored: Shaped[np.ndarray, "..."]) -> Shaped[np.ndarray, "..."]:
        """Stored values as the environment gave them, as far as float32 has kept them."""
        if not self.origin:
            return stored
        offsets = stored.astype(np.float64 if np.dtype(self.dtype).kind == "f" else np.int64)
        return offsets.astype(self.dtype) + self._origin_for(stored)

    def _origin_for(self, values: Shaped[Array, "..."]) -> Shaped[np.ndarray, "..."]:
        batch = (1,) * (values.ndim - len(self.shape))
        return np.array(self.origin, self.dtype).reshape(batch + self.shape)

    @cached_property
    def _ready_dtype(self) -> np.dtype | None:
        """The dtype of a whole observation that needs no converting, if there is one."""
        return None if self.path or self.origin else self.stored_dtype

    @cached_property
    def _is_one_category(self) -> bool:
        return self.kind == "category" and self.path == self.shape == ()

    def fault(self, batch: np.ndarray) -> str | None:
        """What is wrong with a batch of this leaf, if anything."""
        if self.kind == "category":
            index = batch.reshape(len(batch), -1) - self.starts
            if ((index < 0) | (index >= self.sizes)).any():
                return f"{self.name} lies outside its space"
        elif batch.dtype.kind == "f" and not np.isfinite(batch).all():
            return f"{self.name} holds NaN or infinity"
        return None


def describe_observations(space: spaces.Space) -> tuple[Leaf, ...]:
    leaves = tuple(_leaves(space, ()))
    inputs = sum(leaf.width for leaf in leaves if leaf.kind != "image")
    if inputs > MAX_INPUTS:
        raise UsageError(
            f"The observation needs {inputs:,} network inputs, and the limit is {MAX_INPUTS:,}. "
            "Describe the state by features in a Box, or by a MultiDiscrete of small factors. "
            "An image must be uint8, or span [0, 1], [−1, 1] or [0, 255]."
        )
    if not any(leaf.width for leaf in leaves):
        raise UsageError(f"The observation space {space} is empty.")
    return leaves


def _leaves(space: spaces.Space, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    match space:
        case spaces.Dict():
            for key in sorted(space.keys(), key=str):
                yield from _leaves(space[key], (*path, key))
        case spaces.Tuple():
            for index, part in enumerate(space):
                yield from _leaves(part, (*path, index))
        case spaces.Discrete() | spaces.MultiDiscrete():
            sizes, starts = sizes_and_starts(space)
            yield Leaf(path, "category", space.shape or (), str(space.dtype), 1.0, sizes, starts)
        case spaces.MultiBinary():
            yield Leaf(path, "vector", space.shape, str(space.dtype))
        case spaces.Box():
            yield _box_leaf(space, path)
        case _:
            raise UsageError(
                f"Observations of type {type(space).__name__} are not supported. Use Box, "
                "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or a Tuple."
                + (_how_to_drop(space, path) if path else "")
            )


def _name(path: tuple[str | int, ...]) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def _how_to_drop(space: spaces.Space, path: tuple[str | int, ...]) -> str:
    wrapper = "gymnasium.wrappers:FilterObservation with the filter_keys to keep"
    if type(space).__module__.startswith("minigrid."):
        wrapper = "minigrid.wrappers:ImgObsWrapper"
    return f" To do without {_name(path)}, set wrappers to {wrapper}."


def sizes_and_starts(
    space: spaces.Discrete | spaces.MultiDiscrete,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(sizes).tolist()), tuple(np.ravel(space.start).tolist())


def _box_leaf(space: spaces.Box, path: tuple[str | int, ...]) -> Leaf:
    shape, dtype = space.shape, str(space.dtype)
    top = float(space.high.max(initial=0))
    in_pixel_range = bool((space.low == 0).all()) and top in (1, 255)
    channel_axes = _channel_axes(shape)
    if channel_axes is not None and (in_pixel_range or dtype == "uint8"):
        return Leaf(path, "image", shape, dtype, top or 1.0, channel_axes=channel_axes)
    is_centred = 0 < top <= 1 and bool(((space.low == -top) & (space.high == top)).all())
    if channel_axes and is_centred:  # With no channels, it is more often a table of features.
        return Leaf(path, "image", shape, dtype, channel_axes=channel_axes)
    return Leaf(path, "vector", shape, dtype, top if in_pixel_range and dtype == "uint8" else 1.0)


def _channel_axes(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes that are neither height nor width, or None if this is no image's shape."""
    if len(shape) == 2:
        return () if min(shape) >= 16 else None
    if len(shape) not in (3, 4):
        return None
    *stack, first, middle, last = shape
    square_first, square_last = first == middle, middle == last
    leading = square_last if square_first != square_last else first < last
    if min(middle, last if leading else first) < SMALLEST_IMAGE:
        return None
    return (*range(len(stack)), len(stack) + (0 if leading else 2))

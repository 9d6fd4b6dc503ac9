"""An observation space as a flat list of array leaves."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from valuerl.errors import UsageError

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

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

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

    def holds(self, values: Any) -> bool:
        """Whether storing these values keeps them. Fractions don't survive in a space of bytes."""
        given = np.asarray(values)
        if self.stored_dtype.kind == "f" or given.dtype == self.stored_dtype:
            return True
        with np.errstate(invalid="ignore"):
            return bool((given.astype(self.stored_dtype) == given).all())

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
            "Describe the state by features in a Box, or by a MultiDiscrete of small factors."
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
            )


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

"""Large images at a lower resolution, for the slim encoder."""

from dataclasses import replace
from itertools import product

import numpy as np

from valuerl.arrays import Array
from valuerl.spaces.observations import Leaf

LEAST_SIDE = 40


def shrunk_leaf(leaf: Leaf) -> Leaf:
    """Its pixels are sums over squares of the leaf's own."""
    if (factor := _factor(leaf)) == 1:
        return leaf
    shape = (n if axis in leaf.channel_axes else n // factor for axis, n in enumerate(leaf.shape))
    return replace(leaf, shape=tuple(shape), scale=leaf.scale * factor**2)


def shrunk(leaf: Leaf, images: Array) -> Array:
    """Axes count from the end, so this takes batches of observations and of stored frames."""
    if (factor := _factor(leaf)) == 1:
        return images
    sides = [axis for axis in range(len(leaf.shape)) if axis not in leaf.channel_axes]

    def pixels_at(corner: tuple[int, ...]) -> Array:
        index = [slice(None)] * images.ndim
        for axis, start in zip(sides, corner, strict=True):
            index[axis - len(leaf.shape)] = slice(
                start, leaf.shape[axis] // factor * factor, factor
            )
        return images[tuple(index)].astype(np.float32)

    first, *others = map(pixels_at, product(range(factor), repeat=2))
    return sum(others, first)


def _factor(leaf: Leaf) -> int:
    return max(1, min(leaf.image_shape[:2]) // LEAST_SIDE) if leaf.kind == "image" else 1

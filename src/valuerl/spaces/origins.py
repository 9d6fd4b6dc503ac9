"""Offsets that would drown a reading in float32, such as a time stamp's 1.8e9."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from valuerl.spaces.observations import Leaf

# Float32 keeps 24 bits. A feature gets an origin if its offset takes 8 of them and it is so large
# that steps of 0.01 begin to vanish, or if its offset takes 16 and it is seen to move at all.
LARGE, SMALL = 2**16, 2**4


def may_need_origin(leaf: Leaf) -> bool:
    return leaf.kind == "vector" and not np.can_cast(leaf.dtype, np.float32)


def with_origin(leaf: Leaf, readings: Sequence[np.ndarray]) -> Leaf:
    """The leaf with an origin from three or more readings, of which one may be wild."""
    if not may_need_origin(leaf) or len(readings) < 3:
        return leaf
    with np.errstate(invalid="ignore", over="ignore"):  # Training names a NaN, with its step.
        values = np.stack([reading.astype(leaf.dtype).ravel() for reading in readings])
        middle = np.sort(values, 0)[len(values) // 2]
        size = abs(middle.astype(float))
        spread = np.sort(abs(values.astype(float) - middle), 0)[-2]
        is_large = (size >= LARGE) & (spread < size / 2**8)
        is_fine = (size >= SMALL) & (size / 2**40 < spread) & (spread < size / 2**16)
    origin = np.where(is_large | is_fine, middle, 0)
    return replace(leaf, origin=tuple(origin.tolist())) if origin.any() else leaf

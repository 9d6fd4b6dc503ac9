"""From observations to network inputs."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from valuerl.arrays import Array, Observation
from valuerl.networks.scaling import DampedScaler, ImageScaler, PixelScaler, Scaler
from valuerl.spaces.observations import Leaf


class Inputs(NamedTuple):
    vectors: tuple[Array, ...]  # Each [batch, width].
    images: tuple[Array, ...]  # Each [batch, height, width, channels].
    whole: Observation = ()  # In place of those, for a user's encoder.
    belongs: Float[Array, "batch steps"] | None = None  # To the episode, of a window in `whole`.
    sequence: "Sequence | None" = None  # For a GRU that learns.


class Sequence(NamedTuple):
    """Runs of steps, among which are those of the batch."""

    steps: Inputs  # Each [runs × time, ...].
    follows: Float[Array, "runs time"]
    places: Int[Array, " batch"]


def as_vector(leaf: Leaf, batch: Array) -> Float[Array, "batch width"]:
    flat = batch.reshape(-1, leaf.width).astype(np.float32)
    return flat if leaf.scale == 1 else flat / leaf.scale


def _one_hot(leaf: Leaf, batch: Array) -> Float[Array, "batch width"]:
    component = np.repeat(np.arange(len(leaf.sizes)), leaf.sizes)
    ranges = zip(leaf.starts, leaf.sizes, strict=True)
    value = np.concatenate([np.arange(start, start + size) for start, size in ranges])
    flat = batch.reshape(-1, len(leaf.sizes))
    repeated = flat if len(leaf.sizes) == 1 else flat[:, component]
    return (repeated == value[None].astype(np.int32)).astype(np.float32)


def _as_image(leaf: Leaf, batch: Array) -> Float[Array, "batch height width channels"]:
    axes = sorted(range(len(leaf.shape)), key=lambda axis: axis in leaf.channel_axes)
    image = batch.transpose(0, *(axis + 1 for axis in axes)).reshape(-1, *leaf.image_shape)
    return image.astype(np.float32) / leaf.scale


def create_scaler(
    leaf: Leaf, vectors: bool, images: bool, damped: bool = False, by_pixel: bool = False
) -> Any:
    if leaf.kind == "image" and images:
        height, width, channels = leaf.image_shape
        kind = PixelScaler if by_pixel else ImageScaler
        # The frames of a stack share their statistics.
        return kind.create(height, width, 1 if leaf.stacked else channels)
    return (
        (DampedScaler if damped else Scaler).create(leaf.width)
        if leaf.kind == "vector" and vectors
        else None
    )


def updated_scaler(leaf: Leaf, scaler: Any, stored: Array) -> Any:
    """The scaler with these rows of the replay counted in."""
    if scaler is None:
        return None
    if leaf.stacked:
        return scaler.updated(stored.reshape(-1, *leaf.stored_shape, 1) / np.float32(leaf.scale))
    rows = _ENCODERS[leaf.kind](leaf, stored.reshape(-1, *leaf.shape))
    new = scaler.updated(rows)
    is_damped = isinstance(scaler, DampedScaler)
    return scaler.damped(new, rows.reshape(*stored.shape[:2], -1)) if is_damped else new


def encode(leaves: tuple[Leaf, ...], scalers: tuple[Any, ...], observation: Observation) -> Inputs:
    vectors: list[Array] = []
    images: list[Array] = []
    for leaf, scaler, batch in zip(leaves, scalers, observation, strict=True):
        x = _ENCODERS[leaf.kind](leaf, batch)
        (images if leaf.kind == "image" else vectors).append(x if scaler is None else scaler(x))
    return Inputs(tuple(vectors), tuple(images))


def keep_whole(
    leaves: tuple[Leaf, ...], scalers: tuple[Any, ...], observation: Observation
) -> Inputs:
    """Each leaf in its own shape, and with its own values unless it is to be standardised."""
    arrays = (
        batch if scaler is None else scaler(as_vector(leaf, batch)).reshape(-1, *leaf.shape)
        for leaf, scaler, batch in zip(leaves, scalers, observation, strict=True)
    )
    return Inputs((), (), tuple(arrays))


def whole_like(leaf: Leaf, normalize: bool) -> np.ndarray:
    """What `keep_whole` gives for one observation."""
    is_scaled = create_scaler(leaf, normalize, images=False) is not None
    return np.zeros(leaf.shape, np.float32 if is_scaled else leaf.stored_dtype)


_ENCODERS = {"vector": as_vector, "image": _as_image, "category": _one_hot}

"""From observations to network inputs."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from valuerl.arrays import Array, Observation
from valuerl.networks.pytree import pytree
from valuerl.spaces.observations import Leaf


class Inputs(NamedTuple):
    vectors: tuple[Array, ...]  # Each [batch, width].
    images: tuple[Array, ...]  # Each [batch, height, width, channels].


@pytree
class Scaler:
    """Standardises by the mean and the deviation of all that it has seen."""

    count: Array
    mean: Array
    deviation: Array
    gain: Array

    @staticmethod
    def create(width: int) -> Any:
        zeros = np.zeros((1, width), np.float32)
        return Scaler(np.zeros((), np.float32), zeros, zeros, zeros + 1)

    def __call__(self, x: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        xp = x.__array_namespace__()
        return xp.minimum(xp.maximum((x - self.mean) * self.gain, -10), 10)

    def updated(self, x: Float[Array, "batch width"]) -> Any:
        count = self.count + len(x)
        share = len(x) / count
        # Measured from a sample, so that a constant input has a deviation of exactly 0.
        mean = x[:1] + (x - x[:1]).mean(0, keepdims=True)
        variance = ((x - mean) ** 2).mean(0, keepdims=True)
        shift = mean - self.mean
        between = share * (1 - share) * shift**2
        deviation = jnp.sqrt((1 - share) * self.deviation**2 + share * variance + between)
        gain = 1 / jnp.where(deviation > 0, deviation, 1)
        return Scaler(count, self.mean + share * shift, deviation, gain)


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


def encode(leaves: tuple[Leaf, ...], scalers: tuple[Any, ...], observation: Observation) -> Inputs:
    vectors, images = [], []
    for leaf, scaler, batch in zip(leaves, scalers, observation, strict=True):
        if leaf.kind == "image":
            images.append(_as_image(leaf, batch))
        elif leaf.kind == "category":
            vectors.append(_one_hot(leaf, batch))
        else:
            vector = as_vector(leaf, batch)
            vectors.append(vector if scaler is None else scaler(vector))
    return Inputs(tuple(vectors), tuple(images))

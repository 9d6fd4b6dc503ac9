"""Convolutions that stay fast inside a compiled loop on a CPU."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Float

from valuerl.arrays import Array
from valuerl.networks.layers import LayerNorm, initial_weights
from valuerl.networks.products import gpu_precision, in_memory, layer_product, precision, rounded
from valuerl.networks.pytree import pytree, static
from valuerl.runtime import has_accelerator
from valuerl.spaces.described import Spaces

Images = Float[Array, "batch height width channels"]
Kernel = Float[Array, "size size channels filters"]
Maps = Float[Array, "batch rows columns filters"]

# Each layer's kernel size, stride and filters.
NATURE = ((8, 4, 32), (4, 2, 64), (3, 1, 64))
SLIM = ((3, 3, 16), (4, 2, 32), (3, 1, 32))  # For a shrunk image.
MINATAR = ((3, 1, 16),)
SMALLEST_FOR_NATURE = 36
MOST_FOR_PATCHES = 100_000  # Inputs. Up to here, patches beat XLA's convolution on a CPU.


@pytree
class Convolution:
    kernel: Array
    bias: Array
    stride: int = static()
    norm: Any = None

    def __call__(self, x: Images) -> Maps:
        is_known = isinstance(x.size, int)  # An export's size is symbolic.
        is_cheap = is_known and (x.size <= MOST_FOR_PATCHES or len(self.kernel) == self.stride)
        by_patches = is_cheap or precision.value == "bfloat16"
        on_cpu: Any = _convolve_by_patches if by_patches else _convolve_on_cpu
        convolve = _convolve_on_gpu if has_accelerator() else on_cpu
        maps = convolve(x, self.kernel, self.stride) + self.bias[None, None, None]
        if self.norm is None:
            return maps
        return self.norm(maps.reshape(-1, len(self.bias))).reshape(maps.shape)


def has_large_images(spaces: Spaces) -> bool:
    images = (leaf for leaf in spaces.leaves if leaf.kind == "image")
    return any(min(leaf.image_shape[:2]) >= SMALLEST_FOR_NATURE for leaf in images)


def create_stack(
    rng: np.random.Generator, shape: tuple[int, int, int], layer_norm: bool, slim: bool
) -> tuple[tuple[Any, ...], int]:
    """The layers for an image of this shape, and their number of outputs."""
    stack, (height, width, channels) = [], shape
    layers = MINATAR if min(height, width) < SMALLEST_FOR_NATURE else SLIM if slim else NATURE
    for size, stride, filters in layers:
        fan_in = size * size * channels
        kernel = initial_weights(rng, fan_in, size, size, channels, filters)
        norm = LayerNorm.create(filters) if layer_norm else None
        stack.append(Convolution(kernel, initial_weights(rng, fan_in, filters), stride, norm))
        height, width = (height - size) // stride + 1, (width - size) // stride + 1
        channels = filters
    return tuple(stack), height * width * channels


def _convolve_natively(x: Images, kernel: Kernel, stride: int, exactness: Any = None) -> Maps:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "VALID", dimension_numbers=layout, precision=exactness
    )


def _convolve_on_gpu(x: Images, kernel: Kernel, stride: int) -> Maps:
    if precision.value == "bfloat16":  # cuDNN sums in float32, and rounds the result too.
        return _convolve_natively(rounded(x), rounded(kernel), stride).astype(x.dtype)
    return _convolve_natively(x, kernel, stride, gpu_precision())


def _convolve_by_patches(x: Images, kernel: Kernel, stride: int) -> Maps:
    """Each patch of the images is a row of one matrix, which all networks that see them share."""
    patches = _patches(in_memory(x), len(kernel), stride)
    weight = kernel.reshape(-1, kernel.shape[-1])
    maps = layer_product(patches.reshape(-1, len(weight)), weight)
    return maps.reshape(*patches.shape[:3], -1)


def _patches(x: Images, size: int, stride: int) -> Float[Array, "batch rows columns size line"]:
    batch, height, width, channels = x.shape
    rows, columns = (np.arange(0, n - size + 1, stride) for n in (height, width))
    if size == stride:
        tiled = x[:, : len(rows) * size, : len(columns) * size]
        return in_memory(tiled.reshape(batch, len(rows), size, len(columns), -1).swapaxes(2, 3))
    corners = np.stack(np.meshgrid(np.arange(batch), rows, columns * channels, indexing="ij"), -1)
    patches = lax.gather(
        x.reshape(batch, height, width * channels),
        corners.reshape(-1, 3).astype(np.int32),
        lax.GatherDimensionNumbers((1, 2), (0,), (0, 1, 2)),
        (1, size, size * channels),
        mode="promise_in_bounds",
    )
    return patches.reshape(batch, len(rows), len(columns), size, -1)


# XLA's own gradient of a convolution is 15 times slower in a loop body than outside one.
@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_on_cpu(x: Array, kernel: Array, stride: int) -> Array:
    return _convolve_natively(x, kernel, stride)


def _forward(x: Array, kernel: Array, stride: int) -> tuple[Array, Any]:
    """The gradient needs the patches anyway."""
    return jax.vjp(partial(_convolve_by_patches, stride=stride), x, kernel)


_convolve_on_cpu.defvjp(_forward, lambda _, backward, gradient: backward(gradient))

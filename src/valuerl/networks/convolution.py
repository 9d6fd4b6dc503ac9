"""Convolutions that stay fast inside a compiled loop on a CPU."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jaxtyping import Float

from valuerl.arrays import Array
from valuerl.networks.layers import initial_weights
from valuerl.networks.products import transposed_product
from valuerl.networks.pytree import pytree, static
from valuerl.runtime import has_accelerator

Images = Float[Array, "batch height width channels"]
Kernel = Float[Array, "size size channels filters"]
Maps = Float[Array, "batch rows columns filters"]

# Each layer's kernel size, stride and filters.
NATURE = ((8, 4, 32), (4, 2, 64), (3, 1, 64))
MINATAR = ((3, 1, 16),)
SMALLEST_FOR_NATURE = 36


@pytree
class Convolution:
    kernel: Array
    bias: Array
    stride: int = static()

    def __call__(self, x: Images) -> Maps:
        convolve = convolve_natively if has_accelerator() else _convolve_on_cpu
        return convolve(x, self.kernel, self.stride) + self.bias[None, None, None]


def create_stack(
    rng: np.random.Generator, height: int, width: int, channels: int
) -> tuple[tuple[Any, ...], int]:
    """The Nature CNN's layers, or MinAtar's for small images, and their number of outputs."""
    stack = []
    for size, stride, filters in NATURE if min(height, width) >= SMALLEST_FOR_NATURE else MINATAR:
        fan_in = size * size * channels
        kernel = initial_weights(rng, fan_in, size, size, channels, filters)
        stack.append(Convolution(kernel, initial_weights(rng, fan_in, filters), stride))
        height, width = (height - size) // stride + 1, (width - size) // stride + 1
        channels = filters
    return tuple(stack), height * width * channels


def convolve_natively(x: Images, kernel: Kernel, stride: int) -> Maps:
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=layout)


def _patches(x: Images, size: int, stride: int) -> Float[Array, "batch rows columns patch"]:
    batch, height, width, channels = x.shape
    rows, columns = (np.arange(0, n - size + 1, stride) for n in (height, width))
    corners = np.stack(np.meshgrid(np.arange(batch), rows, columns * channels, indexing="ij"), -1)
    patches = lax.gather(
        x.reshape(batch, height, width * channels),
        corners.reshape(-1, 3).astype(np.int32),
        lax.GatherDimensionNumbers((1, 2), (0,), (0, 1, 2)),
        (1, size, size * channels),
        mode="promise_in_bounds",
    )
    return patches.reshape(batch, len(rows), len(columns), -1)


# XLA's own gradient of a convolution is 15 times slower in a loop body than outside one.
@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_on_cpu(x: Array, kernel: Array, stride: int) -> Array:
    return convolve_natively(x, kernel, stride)


def _forward(x: Array, kernel: Array, stride: int) -> tuple[Array, tuple[Array, Array]]:
    return _convolve_on_cpu(x, kernel, stride), (x, kernel)


def _backward(stride: int, inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, kernel = inputs
    patches, to_images = jax.vjp(lambda x: _patches(x, len(kernel), stride), x)
    filters = kernel.shape[-1]
    flat = gradient.reshape(-1, filters)
    of_kernel = transposed_product(patches.reshape(len(flat), -1), flat).reshape(kernel.shape)
    of_patches = (flat @ kernel.reshape(-1, filters).T).reshape(patches.shape)
    return to_images(of_patches)[0], of_kernel


_convolve_on_cpu.defvjp(_forward, _backward)

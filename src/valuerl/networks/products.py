"""Matrix products: in full float32 on a GPU, and with fast gradients on a CPU."""

import jax
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import optimization_barrier
from jaxtyping import Float

from valuerl.arrays import Array
from valuerl.runtime import has_accelerator


def product(
    x: Float[Array, "batch inputs"], weight: Float[Array, "inputs outputs"]
) -> Float[Array, "batch outputs"]:
    if isinstance(x, np.ndarray):
        return x @ weight
    if has_accelerator():  # Its default keeps three digits, too few to tell close Q-values apart.
        return jax.numpy.matmul(x, weight, precision="highest")
    return _product_on_cpu(x, weight)


def in_memory(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Written out in full, and not worked out again inside each loop that reads it."""
    return with_layout_constraint(jax.numpy.asarray(x), Layout(tuple(range(x.ndim))))


def transposed_product(
    x: Float[Array, "rows inputs"], y: Float[Array, "rows outputs"]
) -> Float[Array, "inputs outputs"]:
    """xᵀ y, by way of whichever transposition moves less."""
    if has_accelerator():
        return product(x.T, y)
    if x.size <= y.size + x.shape[1] * y.shape[1]:
        return _transposed(x) @ y
    return _transposed(_transposed(y) @ x)


def _transposed(x: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """A copy of its own. Fused with what comes before or after, it is several times slower."""
    return optimization_barrier(in_memory(in_memory(x).T))


@jax.custom_vjp
def _product_on_cpu(x: Array, weight: Array) -> Array:
    return x @ weight


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return x @ weight, (x, weight)


def _backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = inputs
    return gradient @ weight.T, transposed_product(x, gradient)


_product_on_cpu.defvjp(_forward, _backward)

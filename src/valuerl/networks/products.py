"""Matrix products whose gradients stay on XLA's fast CPU kernels."""

import jax
from jax.lax import optimization_barrier
from jaxtyping import Float

from valuerl.arrays import Array


def transposed_product(
    x: Float[Array, "rows inputs"], y: Float[Array, "rows outputs"]
) -> Float[Array, "inputs outputs"]:
    """xᵀ y. The barriers keep XLA from folding the transposition into a slower kernel."""
    if x.size <= y.size + x.shape[1] * y.shape[1]:
        return optimization_barrier(x.T) @ y
    return optimization_barrier(optimization_barrier(y.T) @ x).T


@jax.custom_vjp
def product(x: Array, weight: Array) -> Array:
    return x @ weight


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return x @ weight, (x, weight)


def _backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = inputs
    return gradient @ weight.T, transposed_product(x, gradient)


product.defvjp(_forward, _backward)

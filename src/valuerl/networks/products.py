"""Matrix products: in a known precision on a GPU, and with fast gradients on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.lax import optimization_barrier
from jaxtyping import Float

from valuerl.arrays import Array
from valuerl.runtime import has_accelerator

# Of the layers that are traced inside `with precision(name)`. It is part of the key of `jax.jit`.
precision = jax.make_user_context("float32")


def gpu_precision() -> str:
    """JAX's word for how a layer multiplies float32 numbers."""
    return "tensorfloat32" if precision.value == "tf32" else "highest"


def layer_product(
    x: Float[Array, "batch inputs"], weight: Float[Array, "inputs outputs"]
) -> Float[Array, "batch outputs"]:
    """In the current `precision`. Only the factors are rounded: the sums are in float32."""
    if isinstance(x, np.ndarray):
        return x @ weight
    if precision.value == "bfloat16":
        return _product_in_bfloat16(x, weight)
    if has_accelerator():
        return jnp.matmul(x, weight, precision=gpu_precision())
    return _product_on_cpu(x, weight)


def product(
    x: Float[Array, "batch inputs"], weight: Float[Array, "inputs outputs"]
) -> Float[Array, "batch outputs"]:
    """In full float32."""
    if isinstance(x, np.ndarray):
        return x @ weight
    return _times(x, weight) if has_accelerator() else _product_on_cpu(x, weight)


def in_memory(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Written out in full, and not worked out again inside each loop that reads it."""
    return with_layout_constraint(jnp.asarray(x), Layout(tuple(range(x.ndim))))


def transposed_product(
    x: Float[Array, "rows inputs"], y: Float[Array, "rows outputs"]
) -> Float[Array, "inputs outputs"]:
    """xᵀ y, by way of whichever transposition moves less."""
    if has_accelerator():
        return _times(x.T, y)
    if x.size <= y.size + x.shape[1] * y.shape[1]:
        return _times(_transposed(x), y)
    return _transposed(_times(_transposed(y), x))


def _times(x: Array, y: Array) -> Array:
    if x.dtype == jnp.bfloat16:
        return jnp.matmul(x, y, preferred_element_type=jnp.float32)
    # A GPU's default keeps three digits, too few to tell close Q-values apart.
    return jnp.matmul(x, y, precision="highest") if has_accelerator() else x @ y


def _transposed(x: Float[Array, "rows columns"]) -> Float[Array, "columns rows"]:
    """A copy of its own. Fused with what comes before or after, it is several times slower."""
    return optimization_barrier(in_memory(in_memory(x).T))


@jax.custom_vjp
def _product_on_cpu(x: Array, weight: Array) -> Array:
    return x @ weight


def _forward(x: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
    return _times(x, weight), (x, weight)


def _backward(inputs: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    x, weight = inputs
    return _times(gradient, weight.T), transposed_product(x, gradient)


_product_on_cpu.defvjp(_forward, _backward)


def rounded(x: Array) -> Array:
    return jnp.asarray(x, jnp.bfloat16)


# JAX's own gradient would multiply in float32, and then round the result.
@jax.custom_vjp
def _product_in_bfloat16(x: Array, weight: Array) -> Array:
    return _times(rounded(x), rounded(weight))


_product_in_bfloat16.defvjp(
    lambda x, weight: _forward(rounded(x), rounded(weight)),
    lambda inputs, gradient: _backward(inputs, rounded(gradient)),
)

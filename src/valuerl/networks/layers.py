"""Dense layers. Weights are drawn with NumPy, which spares a compilation for each shape."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from valuerl.arrays import Array
from valuerl.networks.products import layer_product, product
from valuerl.networks.pytree import pytree


def initial_weights(rng: np.random.Generator, fan_in: int, *shape: int) -> Float[np.ndarray, "..."]:
    return (2 * rng.random(shape, np.float32) - 1) * np.float32(fan_in**-0.5)


def relu(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return np.maximum(x, 0) if isinstance(x, np.ndarray) else jax.nn.relu(x)


@pytree
class Linear:
    weight: Array
    bias: Array
    spread: Any = None  # In a noisy layer, a Linear that holds each parameter's σ.

    @staticmethod
    def create(rng: np.random.Generator, inputs: int, outputs: int, noisy: bool) -> Any:
        weight = initial_weights(rng, inputs, inputs, outputs)
        bias = initial_weights(rng, inputs, 1, outputs)
        sigma = 0.5 * inputs**-0.5
        spread = Linear(np.full_like(weight, sigma), np.full_like(bias, sigma)) if noisy else None
        return Linear(weight, bias, spread)

    def __call__(self, x: Float[Array, "batch inputs"]) -> Float[Array, "batch outputs"]:
        return layer_product(x, self.weight) + self.bias


@pytree
class LayerNorm:
    gain: Array
    bias: Array

    @staticmethod
    def create(width: int) -> Any:
        return LayerNorm(np.ones((1, width), np.float32), np.zeros((1, width), np.float32))

    def __call__(self, x: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        width = x.shape[-1]
        centred = x - x.sum(-1, keepdims=True) / width
        variance = (centred * centred).sum(-1, keepdims=True) / width
        return centred / x.__array_namespace__().sqrt(variance + 1e-5) * self.gain + self.bias


@pytree
class RMSNorm:
    """With no gain and no bias, at about half of LayerNorm's cost."""

    def __call__(self, x: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        if isinstance(x, np.ndarray):
            return x / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + 1e-6)
        return _normed(x)


def _row_means(x: Array) -> Array:
    """As a product: on a CPU, XLA's sum over rows can take as long as a whole layer."""
    return product(x, np.full((x.shape[1], 1), 1 / x.shape[1], np.float32))


@jax.custom_vjp
def _normed(x: Array) -> Array:
    return _normed_with_gain(x)[0]


def _normed_with_gain(x: Array) -> tuple[Array, tuple[Array, Array]]:
    gain = jax.lax.rsqrt(_row_means(x * x) + 1e-6)
    return x * gain, (x * gain, gain)


_normed.defvjp(_normed_with_gain, lambda y, g: ((g - y[0] * _row_means(g * y[0])) * y[1],))


def _is_noisy(node: Any) -> bool:
    return isinstance(node, Linear) and node.spread is not None


def noise_size(networks: Any) -> int:
    """How many Gaussian numbers `perturb` needs."""
    layers = filter(_is_noisy, jax.tree.leaves(networks, is_leaf=_is_noisy))
    return sum(sum(layer.weight.shape) for layer in layers)


def perturb[T](networks: T, noise: Float[Array, " size"]) -> T:
    """Draw each noisy layer's weights: μ + σ · f(ε_in) f(ε_out), with f(x) = sign(x) √|x|."""
    unused = jnp.sign(noise) * jnp.sqrt(abs(noise))

    def drawn(layer: Any) -> Any:
        nonlocal unused
        if not _is_noisy(layer):
            return layer
        of_inputs, of_outputs, unused = jnp.split(unused, np.cumsum(layer.weight.shape))
        return Linear(
            layer.weight + layer.spread.weight * jnp.outer(of_inputs, of_outputs),
            layer.bias + layer.spread.bias * of_outputs[None],
        )

    return jax.tree.map(drawn, networks, is_leaf=_is_noisy)

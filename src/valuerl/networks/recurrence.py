"""A gated recurrent unit (Cho et al.), behind one dense layer."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from valuerl.arrays import Array
from valuerl.networks.layers import Linear, initial_weights, relu
from valuerl.networks.products import in_memory, product, transposed_product
from valuerl.networks.pytree import pytree

LONGEST_MEMORY = 100  # Steps, of the slowest unit at the start.
Hidden = Float[Array, "*batch size"]
Gates = Float[Array, "*batch gates"]  # Three for each unit.


@pytree
class GRU:
    embedding: Linear
    reading: Linear
    weight: Array

    @staticmethod
    def create(rng: np.random.Generator, inputs: int, size: int) -> Any:
        reading = Linear.create(rng, size, 3 * size, noisy=False)
        # Units begin with memories of all lengths, or no gradient would reach a distant step.
        reading.bias[0, size : 2 * size] = np.linspace(-1, np.log(LONGEST_MEMORY), size)
        reading = replace(reading, weight=2 * reading.weight)
        embedding = Linear.create(rng, inputs, size, noisy=False)
        return GRU(embedding, reading, initial_weights(rng, size, size, 3 * size))

    def step(self, h: Hidden, x: Float[Array, "*batch inputs"]) -> Hidden:
        return _gated(h, self._read(x), product(h, self.weight))

    def __call__(
        self,
        x: Float[Array, "steps inputs"],
        follows: Float[Array, "runs time"],
        places: Int[Array, " batch"],
    ) -> Float[Array, "batch size"]:
        """The states at some of the steps. Each run, and each episode in it, begins from zeros."""
        runs, time = follows.shape
        read = self._read(x.reshape(runs, time, -1).swapaxes(0, 1).reshape(x.shape))
        states = _unrolled(self.weight, read.reshape(time, runs, -1), follows.T[..., None])
        return states.reshape(len(x), -1)[places % time * runs + places // time]

    def _read(self, x: Float[Array, "batch inputs"]) -> Float[Array, "batch gates"]:
        return self.reading(relu(self.embedding(x)))


def _gated(h: Hidden, read: Gates, recalled: Gates) -> Hidden:
    """h′ = z h + (1 − z) tanh(W x + r U h), where `read` is W x and `recalled` is U h."""
    xp, n = h.__array_namespace__(), h.shape[-1]
    r, z = (
        0.5 + 0.5 * xp.tanh(0.5 * (read[..., i : i + n] + recalled[..., i : i + n])) for i in (0, n)
    )
    new = xp.tanh(read[..., 2 * n :] + r * recalled[..., 2 * n :])
    return new + z * (h - new)


@jax.custom_vjp
def _unrolled(weight: Array, read: Array, follows: Array) -> Array:
    return _forward(weight, read, follows)[0]


def _forward(weight: Array, read: Array, follows: Array) -> tuple[Array, Any]:
    def step(h: Hidden, now: tuple[Array, Array]) -> tuple[Hidden, tuple[Array, Array]]:
        recalled = product(h, weight)
        h = _gated(h * now[1], now[0], recalled * now[1])
        return h, (h, recalled)

    first = jnp.zeros((read.shape[1], len(weight)))
    _, (states, recalled) = jax.lax.scan(step, first, (read, follows))
    return states, (weight, read, follows, states, recalled)


def _backward(kept: Any, gradient: Array) -> tuple[Array, Array, None]:
    """Only one product must wait for the step after it. The rest is done for all steps at once."""
    weight, read, follows, states, recalled = kept
    before = jnp.concatenate([jnp.zeros_like(states[:1]), states[:-1]])
    # Each unit depends on its own columns alone, so these are all its derivatives.
    _, pull = jax.vjp(lambda h, x, u: _gated(h * follows, x, u * follows), before, read, recalled)
    by_state, by_read, by_recalled = pull(jnp.ones_like(states))
    transposed = in_memory(weight.T)

    def step(later: Hidden, now: tuple[Array, ...]) -> tuple[Hidden, Hidden]:
        whole = later + now[0]
        return whole * now[1] + product(_for_gates(whole, now[2]), transposed), whole

    steps = gradient, by_state, by_recalled
    _, whole = jax.lax.scan(step, jnp.zeros_like(gradient[0]), steps, reverse=True)
    rows = (x.reshape(-1, x.shape[-1]) for x in (before, _for_gates(whole, by_recalled)))
    return transposed_product(*rows), _for_gates(whole, by_read), None


def _for_gates(gradient: Hidden, slopes: Gates) -> Gates:
    by_gate = slopes.reshape(*slopes.shape[:-1], 3, -1)
    return (gradient[..., None, :] * by_gate).reshape(slopes.shape)


_unrolled.defvjp(_forward, _backward)

import jax
import jax.numpy as jnp
import numpy as np
import optax
from pytest import approx

from valuerl.agents.soap import soap


def descended(optimizer, loss, weights, steps):
    def step(carry, _):
        weights, state = carry
        change, state = optimizer.update(jax.grad(loss)(weights), state, weights)
        return (optax.apply_updates(weights, change), state), None

    return jax.lax.scan(step, (weights, optimizer.init(weights)), length=steps)[0][0]


def test_the_first_step_is_adams_at_a_hundredth_of_the_rate_with_weight_decay():
    slopes = np.float32([[3, -2], [0.1, 0]])
    stepped = descended(soap(0.5), lambda w: (slopes * w).sum(), jnp.ones((2, 2)), 1)
    assert np.array(stepped) == approx(1 - 0.5 * (np.sign(slopes) / 100 + 0.01), rel=1e-5)


def test_it_fits_correlated_inputs_far_sooner_than_adam():
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.standard_normal((16, 16)))[0]
    x = np.float32(rng.standard_normal((256, 16)) * np.logspace(0, -2, 16)[None] @ turn)
    truth = np.float32(rng.uniform(-0.3, 0.3, (16, 4)))

    def loss(w):
        return ((x @ (w - truth)) ** 2).mean()

    each = (descended(x, loss, jnp.zeros((16, 4)), 2000) for x in (soap(1e-3), optax.adam(1e-3)))
    ours, adams = map(loss, each)
    assert ours < adams / 100

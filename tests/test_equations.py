import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

from valuerl import behaviors
from valuerl import equations as eq
from valuerl.networks import convolution
from valuerl.networks.heads import CategoricalHead, QuantileHead, Target, duel
from valuerl.networks.layers import LayerNorm, Linear, noise_size, perturb
from valuerl.networks.scaling import Scaler
from valuerl.runtime import on_cpu


def a(*values):
    return np.array(values, np.float32)


def test_soft_value_and_policy_of_a_bandit():
    assert eq.soft_value(a(1, 0), 0.5) == approx(1.063, abs=1e-3)
    assert eq.softmax(a(1, 0) / 0.5)[0] == approx(0.881, abs=1e-3)


def test_discrete_sac_at_the_softmax_equals_soft_q_and_is_at_its_optimum():
    rng, slope = np.random.default_rng(0), jax.jit(jax.grad(eq.policy_value))
    for alpha in (0.05, 0.2, 3.0):
        q = rng.normal(size=5).astype(np.float32)
        best = eq.policy_value(q / alpha, q, alpha)
        assert best == approx(eq.soft_value(q, alpha), abs=1e-5)
        assert np.abs(slope(q / alpha, q, alpha)).max() < 1e-5
        others = rng.normal(size=(50, 5)).astype(np.float32) * 3
        assert (eq.policy_value(others, np.tile(q, (50, 1)), alpha) < best).all()


def test_soft_value_falls_to_the_max_as_alpha_vanishes():
    values = [eq.soft_value(a(300, 299.9, -50), alpha) for alpha in (1.0, 0.1, 1e-3, 1e-9)]
    assert values[0] > values[1] > values[2]
    assert values[2:] == approx([300, 300])


def test_double_value_judges_the_choosers_action():
    assert eq.double_value(a(1, 5, 2), a(30, 10, 20)) == 10


def test_kl_has_its_direction():
    p, q = np.log(a(0.5, 0.5)), np.log(a(0.9, 0.1))
    assert eq.kl_divergence(p, q) == approx(0.5108, abs=1e-4)
    assert eq.kl_divergence(q, p) == approx(0.3681, abs=1e-4)


def test_illegal_actions_count_nowhere_and_make_no_nan():
    @jax.jit
    def figures(q, legal):
        q = eq.mask_illegal(q, legal)
        kl = eq.kl_divergence(eq.mask_illegal(jnp.ones(len(q)), legal), q)
        return jnp.stack([q.max(), eq.soft_value(q, 1e-3), kl, eq.entropy(eq.softmax(q))])

    legal = np.array([True, True, False])
    assert np.array(figures(a(1, 0, 100), legal)) == approx(np.array(figures(a(1, 0), None)))
    assert np.isfinite(jax.jit(jax.jacobian(figures))(a(1, 0, 100), legal)).all()


def test_squashed_gaussian_density():
    action, log_density = eq.squashed_gaussian(a(0.5), np.log(a(2)), a(0.25))
    gaussian = math.exp(-(0.25**2) / 2) / (2 * math.sqrt(2 * math.pi))
    assert action == approx([math.tanh(1)])
    assert math.exp(log_density) == approx(gaussian * math.cosh(1) ** 2, rel=1e-5)
    for raw in (20, -20):
        assert eq.squashed_gaussian(a(raw), a(0), a(0))[1] == approx(37.695, abs=1e-3)


def test_huber_and_munchausen():
    assert eq.huber(a(0.5, -3)) == approx([0.125, 2.5])
    assert eq.munchausen_bonus(a(1.7, -5, 3), a(2, 2, 2)) == approx([-0.3, -1, 0])


def test_dueling_centres_the_advantages():
    assert duel(a(10, 1, 2, 6).reshape(1, 4, 1)).ravel() == approx([8, 9, 13])


def test_quantile_head():
    # The targets are 1 + 0.5 × (0, 4) = (1, 3), and τ = (¼, ¾).
    target = Target(a(1)[0], a(0.5)[0], a(2)[0], a(0, 4)[None], a(1))
    loss, _ = QuantileHead(2).loss(a(0, 2), target)
    assert loss == approx((0.25 * (0.5 + 2.5) + 0.25 * 0.5 + 0.75 * 0.5) / 2)


def test_categorical_head():
    assert eq.project(a(0.25, 7), a(0.8, 0.2), a(0, 1, 2)) == approx([0.6, 0.2, 0.2])
    assert eq.project(a(2, -7), a(0.5, 0.5), a(0, 1, 5)) == approx([0.5, 0.375, 0.125])
    # All mass at 2 moves to 0.5 + 0.5 × 2 = 1.5: half on each of the upper atoms.
    target = Target(a(0.5)[0], a(0.5)[0], a(2)[0], a(-99, -99, 0)[None], a(1))
    loss, _ = CategoricalHead(3, 0.0, 2.0).loss(np.log(a(0.5, 0.4, 0.1)), target)
    assert loss == approx(-(math.log(0.4) + math.log(0.1)) / 2, rel=1e-5)


def test_layer_norm():
    norm = LayerNorm(a(2, 2)[None], a(0, 1)[None])
    assert norm(a(1, 5)[None])[0] == approx([-2, 3], abs=1e-4)


def test_noisy_layer_draws_factorised_weights():
    layer = Linear(a(1, 1)[:, None], a(0)[None], Linear(a(0.5, 0.5)[:, None], a(0.1)[None]))
    drawn = perturb(layer, jnp.array([4.0, -1, 9]))
    assert noise_size(layer) == 3
    assert drawn.weight.ravel().tolist() == approx([1 + 0.5 * 2 * 3, 1 - 0.5 * 3])
    assert drawn.bias.item() == approx(0.3)


def test_scaler_matches_the_statistics_of_all_it_has_seen():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(300, 3)) * [1e-3, 100, 0] + [0, 5000, 1234.567]).astype(np.float32)
    scaler = Scaler.create(3)
    for part in np.split(x, 3):
        scaler = jax.jit(Scaler.updated)(scaler, part)
    scaled = np.asarray(scaler(jnp.asarray(x)))
    assert scaled.mean(0) == approx([0, 0, 0], abs=1e-3)
    assert scaled.std(0) == approx([1, 1, 0], abs=3e-3)  # The first batch is trimmed closely.


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (3, 1), (3, 3)])
def test_cpu_convolution_has_the_true_gradient(size, stride):
    rng = np.random.default_rng(0)
    x, kernel = (rng.normal(size=s).astype("f4") for s in [(2, 17, 22, 3), (size, size, 3, 5)])

    def gradients(convolve):
        return jax.jit(jax.grad(lambda *xs: jnp.sin(convolve(*xs, stride)).sum(), (0, 1)))(
            x, kernel
        )

    with on_cpu():
        native = gradients(convolution._convolve_natively)
        for ours in (convolution._convolve_on_cpu, convolution._convolve_by_patches):
            for got, expected in zip(gradients(ours), native, strict=True):
                np.testing.assert_allclose(got, expected, atol=1e-3)


def test_epsilon_greedy_draws_only_legal_actions_in_proportion():
    legal = np.array([[False, True, True, False]])
    p = behaviors.with_random_actions(behaviors.greedy(a(0, 1, 2, 0)[None]), 0.2, legal)
    uniform = np.r_[np.arange(1000) / 1000, np.nextafter(np.float32(1), 0)].astype("f4")[:, None]
    counts = np.bincount(behaviors.draw(np.tile(p, (1001, 1)), uniform), minlength=4)
    assert counts[[0, 3]].sum() == 0
    assert counts[1:3] == approx([100, 900], abs=2)

from types import SimpleNamespace

import jax
import numpy as np
import pytest
from pytest import approx

from valuerl.agents.models import Valuation
from valuerl.agents.traces import Appraisal, traced_targets
from valuerl.networks.inputs import encode, updated_scaler
from valuerl.networks.scaling import (
    DampedScaler,
    Horizon,
    ImageScaler,
    PixelScaler,
    RewardUnits,
    Scaler,
)
from valuerl.networks.shrinking import shrunk, shrunk_leaf
from valuerl.replay.windows import Window
from valuerl.spaces.observations import Leaf

UPDATE = jax.jit(lambda scaling, *seen: scaling.updated(*seen))


def fitted(readings):
    scaler = Scaler.create(1)
    for batch in np.float32(readings).reshape(-1, 250, 1):
        scaler = UPDATE(scaler, batch)
    scaler = jax.device_get(scaler)
    return lambda *x: scaler(np.float32(x)[:, None])[:, 0]


def normal():
    return np.random.default_rng(0).standard_normal(20_000)


@pytest.mark.parametrize("wild", [1e3, -1e9, 3e38])
@pytest.mark.parametrize("first", [0, 700])
def test_wild_readings_leave_the_ordinary_ones_alone(wild, first):
    readings = 50 + 3 * normal()
    readings[first::1000] = wild
    scaled = fitted(readings)
    assert scaled(47, 50, 53) == approx([-1, 0, 1], abs=0.05)
    assert 5 < abs(scaled(wild)) <= 9


@pytest.mark.parametrize("noise", [0, 0.01])
def test_rare_readings_stay_apart(noise):
    readings = noise * normal()
    readings[100::400], readings[300::400] = 8, 10
    quiet, low, high = fitted(readings)(0, 8, 10)
    assert quiet == approx(0, abs=0.1)
    assert low > 1 and high - low > 1.5


def test_a_feature_that_wakes_late_is_standardised():
    assert fitted([*np.zeros(1000), *(1e-4 * normal())])(-1e-4, 1e-4) == approx([-1, 1], abs=0.1)


def test_scaling_keeps_the_order_and_agrees_between_numpy_and_jax():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        scaler = UPDATE(Scaler.create(1), np.float32(rng.standard_cauchy((250, 1)) ** 3))
        x = np.sort(np.float32(rng.standard_cauchy((250, 1)) ** 3), 0)
        scaled = jax.device_get(scaler)(x)
        assert (np.diff(scaled, axis=0) >= 0).all()
        assert scaled == approx(np.array(jax.jit(Scaler.__call__)(scaler, x)), abs=1e-4)


def test_an_image_loses_its_background_and_its_unit():
    images = np.ones((2, 2, 2, 1), np.float32)
    images[0, 0, 0] = 3
    for unit in (1, 1e-3):
        scaled = UPDATE(ImageScaler.create(2, 2, 1), unit * images)(unit * images)
        assert np.ravel(scaled) == approx([2, 0, 0, 0, -2, 0, 0, 0], abs=1e-3)


@pytest.mark.parametrize(
    ("rewards", "steps", "scale", "centre"),
    [([1, 7], 5, 3, 4), ([1, 7], 0, 5, 0), ([-2, -2], 5, 2, 0), ([0, 0], 5, 1, 0)],
)
def test_rewards_are_centred_only_if_they_vary_and_lengths_do_not(rewards, steps, scale, centre):
    horizon = Horizon(np.float32(steps), np.float32(1))
    units = UPDATE(RewardUnits.create(), np.float32([99, *rewards]), np.arange(3) > 0, horizon)
    assert [units.scale, units.centre] == approx([scale, centre])


def traced(taken, real=(1, 1, 1), tolerance=0.0, trace=1.0, advantage_learning=0.0):
    """Rewards of 1, 2 and 4, a discount of a half, and a value of 8 in every state."""
    column = lambda *x: np.float32(x)[:, None]  # noqa: E731
    window = Window(column(1, 2, 4), column(0.5, 0.5, 0.5), column(*real) > 0, None, None, None)
    value = column(8, 8, 8, 8)
    appraisal = Appraisal(Valuation(value, None), value, column(*taken, 8))
    how = trace, np.float32(tolerance), advantage_learning
    target = traced_targets(SimpleNamespace(units=None), window, appraisal, *how)
    return np.ravel(target.centred).tolist()


def test_traced_returns_by_hand():
    assert traced([8, 8, 8]) == [4, 6, 8]
    assert traced([8, 8, 8], trace=0.5) == [4.5, 6, 8]
    assert traced([8, 7, 8]) == [5, 6, 8]  # The policy would not have taken the second action.
    assert traced([8, 8, 8], real=(1, 0, 1)) == [5, 0, 8]
    assert traced([8, 7, 8], advantage_learning=0.5) == [5, 5.5, 8]
    # The TD errors are −3, −1 and 0, so the gap of 1 is 3/4 of the typical one.
    assert traced([8, 7, 8], tolerance=0.75)[0] == approx(5 - np.exp(-1))


def test_damping_spares_smooth_features_and_turns_spikes_down():
    rng = np.random.default_rng(0)
    time = np.arange(400)[:, None] + 100 * np.arange(4)[None]
    spikes = rng.standard_normal(time.shape) * (rng.random(time.shape) < 0.15)
    rows = np.float32(np.stack([np.sin(time / 20), rng.standard_normal(time.shape), spikes], -1))
    scaler, leaf = DampedScaler.create(3), Leaf((), "vector", (3,), "float32")
    for part in np.split(rows, 10):
        scaler = jax.jit(updated_scaler, static_argnums=0)(leaf, scaler, part)
    assert np.ravel(scaler.volume) == approx([1, 0.34, 0.05], abs=0.03)


@pytest.mark.parametrize(("shape", "axes"), [((2, 80, 81), (0,)), ((80, 81, 2), (2,))])
def test_the_slim_encoder_reads_the_mean_of_each_square(shape, axes):
    leaf = Leaf((), "image", shape, "uint8", 255.0, channel_axes=axes)
    images = np.random.default_rng(0).integers(256, size=(3, *shape), dtype=np.uint8)
    (seen,) = encode((shrunk_leaf(leaf),), (None,), (shrunk(leaf, images),)).images
    whole = np.moveaxis(images, axes[0] + 1, -1)[:, :, :80] / 255
    assert seen == approx(whole.reshape(3, 40, 2, 40, 2, 2).mean((2, 4)), abs=1e-6)


def test_a_rare_dim_pixel_outshines_a_bright_one_that_blinks():
    images = np.zeros((1000, 1, 3, 1), np.float32)
    images[0, 0, 0], images[::2, 0, 1], images[:, 0, 2] = 0.3, 1, 0.5
    ball, score, wall = np.ravel(UPDATE(PixelScaler.create(1, 3, 1), images)(images[:1]))
    assert (ball, score, wall) == approx((0.3 / (0.0095 + 0.015), 0.5 / 0.515, 0), rel=0.01)


@pytest.mark.parametrize("rows", [28, 48, 56, 96, 248])
def test_a_constant_reward_has_no_deviation_however_the_sums_round(rows):
    rewards, real = np.full(rows + 8, -1, "f4"), np.arange(rows + 8) >= 8
    horizon = Horizon(np.float32(100), np.float32(0))
    units = UPDATE(RewardUnits.create(), rewards, real, horizon)
    assert (units.deviation, units.scale, units.centred) == (0, 1, False)

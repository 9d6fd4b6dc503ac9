"""Running statistics that bring inputs and values to a size that a network can learn."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from valuerl.arrays import Array
from valuerl.networks.pytree import pytree

BULK = 5.0  # Deviations. Readings beyond it can't inflate the deviation unless 1 in 25 is.
TAIL = 4.0  # The most that lying beyond the bulk adds to an input.
SHARPEST = 10.0  # Readings in the tail that differ by a tenth of their size stay well apart.
COMMON = 0.1  # A feature that leaves its usual value less often than this has no bulk.
QUIETEST = 0.05
DIMMEST = 1 / 8  # The least deviation that a channel is divided by, as a share of its peak.
STILLEST = 0.03  # Added to a pixel's deviation, as a share of its channel's peak.


def merged_moments(mean: Array, deviation: Array, x: Array, shares: Array) -> tuple[Array, Array]:
    """The moments once rows are added, each with its share of the new total count."""
    share = shares.sum(0, keepdims=True).clip(0, 1)
    weights = shares / jnp.where(share > 0, share, 1)
    # Measured from a sample, so that a constant has a deviation of exactly 0.
    sample = jnp.take_along_axis(x, shares.argmax(0, keepdims=True), 0)
    new_mean = sample + (weights * (x - sample)).sum(0, keepdims=True)
    shift = new_mean - mean
    within = (shares * (x - new_mean) ** 2).sum(0, keepdims=True)
    variance = (1 - share) * deviation**2 + within + share * (1 - share) * shift**2
    return mean + share * shift, jnp.sqrt(variance)


@pytree
class Tail:
    """Places a distance beyond the bulk among those seen, taking their logs to be logistic."""

    count: Array
    mean: Array  # Of the logs.
    deviation: Array
    middle: Array  # The log of the distance that gives half of the height.
    sharpness: Array
    height: Array

    @staticmethod
    def create(width: int) -> Any:
        zeros = np.zeros((1, width), np.float32)
        return Tail(zeros, zeros, zeros, zeros, zeros + 1, zeros + TAIL)

    def __call__(self, beyond: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        xp = beyond.__array_namespace__()
        place = (xp.log(abs(beyond) + 1e-37) - self.middle) * self.sharpness
        return xp.sign(beyond) * self.height * (0.5 + 0.5 * xp.tanh(0.5 * place))

    def updated(self, beyond: Float[Array, "batch width"], bulk_deviation: Array) -> Any:
        count = self.count + (beyond > 0).sum(0, keepdims=True)
        shares = (beyond > 0) / count.clip(1)
        mean, deviation = merged_moments(self.mean, self.deviation, _log(beyond), shares)
        # The tail is never steeper than the bulk.
        least = jnp.log(TAIL * bulk_deviation)
        middle = jnp.where((count > 0) | (bulk_deviation == 0), jnp.maximum(mean, least), least)
        sharpness = jnp.minimum(1 / deviation, jnp.exp(middle - least)).clip(1, SHARPEST)
        return Tail(count, mean, deviation, middle, sharpness, jnp.full_like(mean, TAIL))


@pytree
class Scaler:
    """Standardises the bulk of each feature, and gives what lies beyond it a scale of its own.

    So a wild reading can't flatten the ordinary ones, and rare readings stay apart.
    """

    count: Array
    mean: Array
    deviation: Array
    gain: Array
    reach: Array  # Of the bulk, from the mean.
    tail: Tail

    @staticmethod
    def create(width: int) -> Any:
        zeros, count = np.zeros((1, width), np.float32), np.zeros((), np.float32)
        return Scaler(count, zeros, zeros, zeros + 1, zeros + BULK, Tail.create(width))

    def __call__(self, x: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        xp, distance = x.__array_namespace__(), x - self.mean
        bulk = xp.minimum(xp.maximum(distance, -self.reach), self.reach)
        if isinstance(x, np.ndarray) and (bulk == distance).all():  # Most often, and much sooner.
            return bulk * self.gain
        return bulk * self.gain + self.tail(distance - bulk)

    def updated(self, x: Float[Array, "batch width"]) -> Any:
        count = self.count + len(x)
        median_of_few = jnp.sort(x[:9], 0)[None, len(x[:9]) // 2]
        mean = jnp.where(self.count > 0, self.mean, median_of_few)
        distance = abs(x - mean)
        # A feature with no bulk yet gets one from its typical move, once it moves often enough.
        moves = (distance > 0).sum(0, keepdims=True)
        typical = jnp.exp(_log(distance).sum(0, keepdims=True) / moves.clip(1))
        opening = jnp.where(self.tail.count + moves > COMMON * count, typical, 0)
        reach = BULK * jnp.where(self.deviation > 0, self.deviation, opening)
        bulk = x.clip(mean - reach, mean + reach)
        mean, deviation = merged_moments(mean, self.deviation, bulk, jnp.ones((len(x), 1)) / count)
        # Readings just past the bulk would blur the scale of those far out.
        tail = self.tail.updated(jnp.where(distance > 2 * reach, distance - reach, 0), deviation)
        return Scaler(count, mean, deviation, _inverse(deviation), BULK * deviation, tail)


@pytree
class DampedScaler(Scaler):
    """Turns down features that jump at some steps and stand still at most, such as contact forces.

    Standardised, dozens of them drown the few that tell the state. None is silenced.
    """

    volume: Array
    moments: Array  # Running means of z, z², the square of its step, and whether it stepped.

    @staticmethod
    def create(width: int) -> Any:
        volume, moments = np.ones((1, width), np.float32), np.zeros((4, width), np.float32)
        return DampedScaler(**vars(Scaler.create(width)), volume=volume, moments=moments)

    def __call__(self, x: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        return Scaler.__call__(self, x) * self.volume

    def damped(self, new: Scaler, x: Float[Array, "time envs width"]) -> Any:
        """A feature stays loud if it changes smoothly, or else if it changes at most steps."""
        volume, moments = self.volume, self.moments
        if len(x) > 1:
            z = new(x.reshape(-1, x.shape[2])).reshape(x.shape)
            step = jnp.diff(z, axis=0)
            seen = jnp.stack([each.mean((0, 1)) for each in (z, z**2, step**2, step != 0)])
            moments += (seen - moments) * (x.shape[0] * x.shape[1] / new.count)
            mean, square, jumps, moves = moments
            correlation = 1 - jumps / (2 * (square - mean**2) + 1e-12)
            volume = (jnp.maximum(correlation, 0.7 * moves) ** 3).clip(QUIETEST, 1)[None]
        return DampedScaler(**vars(new), volume=volume, moments=moments)


@pytree
class ImageScaler:
    """Takes each pixel's mean away, and divides each channel by its deviation."""

    count: Array
    mean: Array
    deviation: Array
    peak: Array
    gain: Array

    @classmethod
    def create(cls, height: int, width: int, channels: int) -> Any:
        pixels = np.zeros((1, height, width, channels), np.float32)
        zeros = np.zeros((1, 1, 1, channels), np.float32)
        return cls(np.zeros((), np.float32), pixels, pixels, zeros, zeros + 1)

    def __call__(self, x: Float[Array, "batch h w channels"]) -> Float[Array, "batch h w channels"]:
        return (x - self.mean) * self.gain

    def updated(self, x: Float[Array, "batch h w channels"]) -> Any:
        count = self.count + len(x)
        shares = jnp.ones((len(x), 1, 1, 1)) / count
        mean, deviation = merged_moments(self.mean, self.deviation, x, shares)
        peak = jnp.maximum(self.peak, abs(x - mean).max((0, 1, 2), keepdims=True))
        spread = jnp.sqrt((deviation**2).mean((1, 2), keepdims=True))
        gain = _inverse(jnp.maximum(spread, DIMMEST * peak))
        return type(self)(count, mean, deviation, peak, gain)


@pytree
class PixelScaler(ImageScaler):
    """Divides each pixel by its own deviation, so that a small ball outshines a large score."""

    def __call__(self, x: Float[Array, "batch h w channels"]) -> Float[Array, "batch h w channels"]:
        return (x - self.mean) * _inverse(self.deviation + STILLEST * self.peak)


class Horizon(NamedTuple):
    """What the episodes so far say of how long a reward goes on being paid."""

    steps: Float[Array, ""]  # Σ γᵏ over an episode, or 0 if their lengths differ.
    ends: Float[Array, ""]  # 1 if they terminate.


@pytree
class RewardUnits:
    """Q = scale · a network's output + centre · the discounted steps that are left.

    The centre is 0 unless no action can change how many steps are left.
    """

    count: Array
    mean: Array
    deviation: Array
    scale: Array
    centre: Array
    horizon: Horizon

    @staticmethod
    def create() -> Any:
        zero, one = np.zeros((), np.float32), np.ones((), np.float32)
        return RewardUnits(zero, zero, zero, one, zero, Horizon(zero, zero))

    @property
    def centred(self) -> Bool[Array, ""]:
        return (self.horizon.steps > 0) & (self.deviation > 0)

    def steps_left(self, output: Float[Array, " batch"]) -> Float[Array, " batch"]:
        return self.horizon.steps * (1 + self.horizon.ends * output)

    def updated(
        self, rewards: Float[Array, " rows"], real: Bool[Array, " rows"], horizon: Horizon
    ) -> Any:
        count = self.count + real.sum()
        moments = merged_moments(self.mean, self.deviation, rewards, real / count.clip(1))
        mean, deviation = (moment[0] for moment in moments)
        # The first rows' shares may add up to just under 1, which would give a constant a spread.
        first = rewards[real.argmax()]
        is_constant = (self.count == 0) & real.any() & ((rewards == first) | ~real).all()
        mean, deviation = jnp.where(is_constant, first, mean), jnp.where(is_constant, 0, deviation)
        # A reward that never varies is a cost of time. Left in, it draws the agent to new states.
        centred = (horizon.steps > 0) & (deviation > 0)
        centre = jnp.where(centred, jnp.where(self.centred, self.centre, mean), 0)
        size = jnp.where(centred, deviation, jnp.hypot(deviation, mean))
        scale = jnp.where(size > 0, size, 1)
        return RewardUnits(count, mean, deviation, scale, centre, horizon)


def _log(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.log(jnp.where(x > 0, x, 1))


def _inverse(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return 1 / jnp.where(x > 0, x, 1)

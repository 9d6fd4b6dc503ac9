"""Traced returns, which follow the replay's actions while those are close to the policy's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from valuerl.agents.learning import Lesson, PerSample
from valuerl.agents.models import Model, Valuation
from valuerl.arrays import Array
from valuerl.equations import traced_returns
from valuerl.replay.windows import Window


class Appraisal(NamedTuple):
    """What the target networks say of some states, and of the actions taken in them."""

    value: Valuation  # V(s)
    chosen: Float[Array, "*states"]  # Q of the policy's own action, centred.
    taken: Float[Array, "*states"]  # Q of the given action, centred.


def traced_targets(
    model: Model,
    window: Window,
    appraisal: Appraisal,
    decay: float,
    tolerance: Float[Array, ""] | float,
    advantage_learning: float = 0.0,
) -> Valuation:
    real, (value, steps_left) = window.real, appraisal.value
    reward = window.reward - model.units.centre if model.units else window.reward
    chosen = appraisal.chosen[:-1]
    gap = jnp.where(real, chosen - appraisal.taken[:-1], 0)
    true_gap = (1 - advantage_learning) * gap
    errors = reward + window.discount * value[1:] - (chosen - true_gap)
    typical_error = jnp.where(real, abs(errors), 0).sum() / real.sum()
    trace = decay * real * jnp.exp(-true_gap.clip(0) / (tolerance * typical_error + 1e-30))

    def returns(reward: Array, value: Array) -> Array:
        return jnp.where(real, traced_returns(reward, window.discount, value, trace), 0)

    if steps_left is not None:
        steps_left = returns(jnp.ones(real.shape), steps_left)
    return Valuation(returns(reward, value) - advantage_learning * gap.clip(0), steps_left)


def steps_left_loss(model: Model, estimate: Valuation, batch: Any) -> PerSample | float:
    """The squared error of the steps left, in units of the horizon."""
    if model.units is None or estimate.steps_left is None or not isinstance(batch, Lesson):
        return 0.0
    horizon = jnp.maximum(jax.lax.stop_gradient(model.units.horizon.steps), 1)
    return ((batch.target.steps_left - estimate.steps_left) / horizon) ** 2

"""Keeping a model's scaling in step with what training has seen."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.learning import State
from valuerl.agents.models import Valuation
from valuerl.arrays import Array
from valuerl.networks.inputs import updated_scaler
from valuerl.networks.network import Network
from valuerl.networks.scaling import Horizon, RewardUnits
from valuerl.replay.ring import Rows
from valuerl.settings.schema import Resolved


def horizon_of(s: Resolved, shortest_terminated: int | None, longest: int) -> Horizon:
    """Lengths count as fixed until an episode outlasts one that terminated."""
    length = shortest_terminated
    if not s.center_rewards or (length and length < longest):
        steps = 0.0
    elif s.gamma == 1:
        steps = length or longest
    else:
        steps = (1 - s.gamma ** (length or math.inf)) / (1 - s.gamma)
    return Horizon(np.float32(steps), np.float32(bool(length)))


def having_seen(
    algorithm: Algorithm, state: State, rows: Rows, horizon: Horizon, has_learned: Bool[Array, ""]
) -> State:
    """The state with these rows counted in its scaling."""
    a, old = state.model.architecture, state.model.units
    scalers = tuple(map(updated_scaler, a.leaves, state.model.scalers, a.as_read(rows.observation)))
    model = replace(state.model, scalers=scalers)
    if model.recall:
        seen = rows.observation, rows.reward, rows.first
        model = replace(model, recall=model.recall.updated(a.spaces.leaves, *seen))
    if old is None:
        return state._replace(model=model)
    new = old.updated(rows.reward.ravel(), ~rows.first.ravel(), horizon)
    new = replace(new, scale=jnp.maximum(new.scale * algorithm.value_unit, algorithm.fixed_alpha))

    def converted(critic: Network) -> Network:
        if not algorithm.settings.center_rewards:
            return replace(
                critic, output=jax.tree.map(lambda x: x * _ratio(old, new), critic.output)
            )
        return _converted_with_centre(critic, old, new, has_learned)

    critics, targets = (tuple(map(converted, each)) for each in (model.critics, state.targets))
    return state._replace(model=replace(model, critics=critics, units=new), targets=targets)


def recentred(state: State, target: Valuation) -> tuple[State, Valuation]:
    """Move the targets' mean into the rewards' centre, which leaves each whole target as it is.

    A network that had to follow that mean would blur the small differences between actions.
    """
    units, (centred, steps_left) = state.model.units, target
    if units is None or steps_left is None:
        return state, target
    shift = jnp.where(units.centred, centred.sum() / steps_left.sum().clip(1), 0)
    model = replace(state.model, units=replace(units, centre=units.centre + shift))
    return state._replace(model=model), Valuation(centred - shift * steps_left, steps_left)


def _ratio(old: RewardUnits, new: RewardUnits) -> Array:
    """What keeps an output's value in the new scale, unless the old one was a mere stand-in."""
    measured = (old.deviation > 0) | (old.mean != 0)
    return jnp.where(measured, jnp.minimum(old.scale / new.scale, 2), 1)


def _converted_with_centre(
    critic: Network, old: RewardUnits, new: RewardUnits, has_learned: Bool[Array, ""]
) -> Network:
    """When centring has to stop, the values take over what the centre had learned to hold."""
    held = jnp.where(has_learned & ~new.centred, old.centre * old.horizon.steps / new.scale, 0)
    is_value = np.arange(critic.output.bias.size)[None] < critic.output.bias.size - 1

    def convert(x: Array, constant: float) -> Array:
        steps_left = constant + old.horizon.ends * x[:, -1:]
        return jnp.where(is_value, x * _ratio(old, new) + held * steps_left, x)

    layer = critic.output
    weight, bias = convert(layer.weight, 0), convert(layer.bias, 1)
    return replace(critic, output=replace(layer, weight=weight, bias=bias))

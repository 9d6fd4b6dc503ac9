"""Keeping a model's scaling in step with what training has seen."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from valuerl.agents.agent import AgentState
from valuerl.networks.inputs import updated_scaler
from valuerl.networks.scaling import Horizon
from valuerl.replay.ring import Rows
from valuerl.settings.resolve import Resolved


def horizon_of(s: Resolved, shortest_terminated: int | None, longest: int) -> Horizon:
    """Lengths count as fixed until an episode outlasts one that terminated."""
    length = shortest_terminated
    if not s.center_rewards or (length and length < longest):
        steps = 0.0
    elif s.gamma == 1:
        steps = length or 0.0
    else:
        steps = (1 - s.gamma ** (length or math.inf)) / (1 - s.gamma)
    return Horizon(np.float32(steps), np.float32(bool(length)))


def having_seen(state: AgentState, rows: Rows, horizon: Horizon) -> AgentState:
    """The state with these rows counted in its scaling."""
    model = state.model
    leaves = model.architecture.spaces.leaves
    model = replace(
        model, scalers=tuple(map(updated_scaler, leaves, model.scalers, rows.observation))
    )
    if model.units is None:
        return state._replace(model=model)
    units = model.units.updated(rows.reward.ravel(), ~rows.first.ravel(), horizon)
    # The critics keep their values in the new scale, unless the old one was a mere stand-in.
    measured = (model.units.deviation > 0) | (model.units.mean != 0)
    ratio = jnp.where(measured, jnp.minimum(model.units.scale / units.scale, 2), 1)
    outputs = model.critics[0].output.bias.size
    factors = jnp.where(np.arange(outputs) < outputs - model.architecture.center_rewards, ratio, 1)
    critics, targets = (
        tuple(network.rescaled(factors[None]) for network in networks)
        for networks in (model.critics, state.targets)
    )
    return state._replace(model=replace(model, critics=critics, units=units), targets=targets)

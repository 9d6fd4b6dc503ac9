"""The compiled half of a round: store what was collected, then make the updates that are due."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt32

from valuerl.agents.agent import Agent, AgentState
from valuerl.arrays import Array
from valuerl.networks.inputs import updated_scaler
from valuerl.networks.scaling import Horizon
from valuerl.replay.ring import Replay, Ring, Rows
from valuerl.replay.samplers import Prioritized, Uniform
from valuerl.seeds import Stream, generator
from valuerl.training import schedules, traces

LEAST_ERROR = 1e-6  # Keeps every transition's priority above 0.


class Updates(NamedTuple):
    """The inputs of a round's updates. Only the first `count` rows are used."""

    count: Int[Array, ""]
    schedule: schedules.UpdateSchedule
    bits: UInt32[Array, "updates batch"]
    noise: Float[Array, "updates n"]
    horizon: Horizon


def plan_updates(
    agent: Agent, noise_size: int, round_index: int, first: int, count: int, horizon: Horizon
) -> Updates:
    s = agent.settings
    most = math.ceil(s.round_length * s.num_envs / s.steps_per_update) + 1
    rng = generator(s.seed, Stream.LEARNING, round_index)
    return Updates(
        np.int32(count),
        schedules.for_updates(s, first, most),
        rng.integers(2**32, size=(most, s.batch_size), dtype=np.uint32),
        rng.standard_normal((most, noise_size), np.float32),
        horizon,
    )


def store_and_learn(
    agent: Agent, ring: Ring, state: AgentState, replay: Replay, rows: Rows, updates: Updates
) -> tuple[AgentState, Replay, Float[Array, "2"]]:
    """Returns the sums of the loss and of the mean Q too. NaN weights make them NaN."""
    replay, state = ring.add(replay, rows), _having_seen(state, rows, updates.horizon)
    learn = _learn_from_traces if agent.settings.trace else _learn_from_transitions
    state, replay, sums = learn(agent, ring, state, replay, updates)
    weights = jnp.concatenate([weight.ravel() for weight in jax.tree.leaves(state.model)])
    return state, replay, jnp.where(jnp.isfinite(weights).all(), sums, jnp.nan)


def _having_seen(state: AgentState, rows: Rows, horizon: Horizon) -> AgentState:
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


def _learn_from_traces(
    agent: Agent, ring: Ring, state: AgentState, replay: Replay, updates: Updates
) -> tuple[AgentState, Replay, Float[Array, "2"]]:
    """Targets are worked out for a block of updates at once, so each state is valued once."""
    most = len(updates.bits)
    size = traces.block_size(agent, most - 1)

    def block(number: Array, carry: tuple[AgentState, Array]) -> tuple[AgentState, Array]:
        first = number * size
        own = (first + np.arange(size)) % most
        bits, noise, tolerance = (
            updates.bits[own],
            updates.noise[own],
            updates.schedule.trace_tolerance,
        )
        state, deal = traces.deal(agent, ring, carry[0], replay, bits, noise, tolerance[first])

        def update(index: Array, carry: tuple[AgentState, Array]) -> tuple[AgentState, Array]:
            now, noise = jax.tree.map(lambda x: x[index], (updates.schedule, updates.noise))
            lesson, weights = traces.lesson(ring, replay, deal, index - first)
            state, losses = agent.learn(
                carry[0], lesson, weights, noise, now.learning_rate, now.copy_target
            )
            return state, carry[1] + jnp.stack([losses.loss, losses.q])

        return jax.lax.fori_loop(
            first, jnp.minimum(first + size, updates.count), update, (state, carry[1])
        )

    state, sums = jax.lax.fori_loop(0, -(-updates.count // size), block, (state, jnp.zeros(2)))
    return state, replay, sums


def _learn_from_transitions(
    agent: Agent, ring: Ring, state: AgentState, replay: Replay, updates: Updates
) -> tuple[AgentState, Replay, Float[Array, "2"]]:
    Carry = tuple[AgentState, Uniform | Prioritized, tuple[Array, Array], Array]

    def draw(sampler: Uniform | Prioritized, index: Array) -> tuple[Array, Array]:
        return sampler.draw(updates.bits[index], updates.schedule.importance_exponent[index])

    def update(index: Array, carry: Carry) -> Carry:
        state, sampler, (slots, weights), sums = carry
        now, noise = jax.tree.map(lambda x: x[index], (updates.schedule, updates.noise))
        batch = ring.gather(replay, slots)
        state, losses = agent.learn(
            state, batch, weights, noise, now.learning_rate, now.copy_target
        )
        priorities = (
            losses.errors / state.model.scale + LEAST_ERROR
        ) ** agent.settings.priority_exponent
        sampler = sampler.reprioritized(slots, priorities)
        # Each update draws for the next. If it read the sum tree before writing, XLA would copy it.
        return state, sampler, draw(sampler, index + 1), sums + jnp.stack([losses.loss, losses.q])

    carry = (state, replay.sampler, draw(replay.sampler, 0), jnp.zeros(2))
    state, sampler, _, sums = jax.lax.fori_loop(0, updates.count, update, carry)
    return state, replay._replace(sampler=sampler), sums

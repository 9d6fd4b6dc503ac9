"""The compiled half of a round: store what was collected, then make the updates that are due."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from valuerl.agents.agent import Agent, AgentState
from valuerl.arrays import Array
from valuerl.networks.scaling import Horizon
from valuerl.replay.ring import Replay, Ring, Rows
from valuerl.replay.samplers import Prioritized, Uniform
from valuerl.seeds import Stream, generator
from valuerl.training import schedules, traces
from valuerl.training.units import having_seen

LEAST_ERROR = 1e-6  # Keeps every transition's priority above 0.


class Updates(NamedTuple):
    """The inputs of a round's updates. Only the first `count` rows are used."""

    count: Int[Array, ""]
    schedule: schedules.UpdateSchedule
    bits: UInt32[Array, "updates batch"]
    noise: Float[Array, "updates n"]
    horizon: Horizon
    has_learned: Bool[Array, ""]  # Before this round.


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
        np.bool_(first),
    )


def store_and_learn(
    agent: Agent, ring: Ring, state: AgentState, replay: Replay, rows: Rows, updates: Updates
) -> tuple[AgentState, Replay, Float[Array, "2"]]:
    """Returns the sums of the loss and of the mean Q too. NaN weights make them NaN."""
    replay = ring.add(replay, rows)
    state = having_seen(agent, state, rows, updates.horizon, updates.has_learned)
    learn = _learn_from_traces if agent.settings.trace else _learn_from_transitions
    state, replay, sums = learn(agent, ring, state, replay, updates)
    weights = jnp.concatenate([weight.ravel() for weight in jax.tree.leaves(state.model)])
    return state, replay, jnp.where(jnp.isfinite(weights).all(), sums, jnp.nan)


def _learn_from_traces(
    agent: Agent, ring: Ring, state: AgentState, replay: Replay, updates: Updates
) -> tuple[AgentState, Replay, Float[Array, "2"]]:
    """Targets are worked out for a block of updates at once, so each state is valued once."""
    most = len(updates.bits)
    size = traces.block_size(agent, most - 1)  # The last row is a spare that few rounds need.

    def block(number: Array, carry: tuple[AgentState, Array]) -> tuple[AgentState, Array]:
        first = number * size
        own = (first + np.arange(size)) % most
        bits, noise = updates.bits[own], updates.noise[own]
        tolerance = updates.schedule.trace_tolerance[first]
        state, deal = traces.deal(agent, ring, carry[0], replay, bits, noise, tolerance)

        def update(index: Array, carry: tuple[AgentState, Array]) -> tuple[AgentState, Array]:
            now, noise = jax.tree.map(lambda x: x[index], (updates.schedule, updates.noise))
            lesson, weights = traces.lesson(ring, replay, deal, index - first)
            state, losses = agent.learn(
                carry[0], lesson, weights, noise, now.learning_rate, now.copy_target
            )
            return state, carry[1] + jnp.stack([losses.loss, losses.q])

        stop = jnp.minimum(first + size, updates.count)
        return jax.lax.fori_loop(first, stop, update, (state, carry[1]))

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
        errors = losses.errors / state.model.scale + LEAST_ERROR
        sampler = sampler.reprioritized(slots, errors**agent.settings.priority_exponent)
        # Each update draws for the next. If it read the sum tree before writing, XLA would copy it.
        return state, sampler, draw(sampler, index + 1), sums + jnp.stack([losses.loss, losses.q])

    carry = (state, replay.sampler, draw(replay.sampler, 0), jnp.zeros(2))
    state, sampler, _, sums = jax.lax.fori_loop(0, updates.count, update, carry)
    return state, replay._replace(sampler=sampler), sums

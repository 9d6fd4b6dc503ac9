"""The compiled half of a round: store what was collected, then make the updates that are due."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt32

from valuerl.agents.agent import Agent, AgentState
from valuerl.arrays import Array
from valuerl.replay.ring import Replay, Ring, Rows
from valuerl.replay.samplers import Prioritized, Uniform
from valuerl.seeds import Stream, generator
from valuerl.training import schedules

LEAST_ERROR = 1e-6  # Keeps every transition's priority above 0.


class Updates(NamedTuple):
    """The inputs of a round's updates. Only the first `count` rows are used."""

    count: Int[Array, ""]
    schedule: schedules.UpdateSchedule
    bits: UInt32[Array, "updates batch"]
    noise: Float[Array, "updates n"]


def plan_updates(
    agent: Agent, noise_size: int, round_index: int, first: int, count: int
) -> Updates:
    s = agent.settings
    most = math.ceil(s.round_length * s.num_envs / s.steps_per_update) + 1
    rng = generator(s.seed, Stream.LEARNING, round_index)
    return Updates(
        np.int32(count),
        schedules.for_updates(s, first, most),
        rng.integers(2**32, size=(most, s.batch_size), dtype=np.uint32),
        rng.standard_normal((most, noise_size), np.float32),
    )


def store_and_learn(
    agent: Agent, ring: Ring, state: AgentState, replay: Replay, rows: Rows, updates: Updates
) -> tuple[AgentState, Replay, Float[Array, "2"]]:
    """Returns the sums of the loss and of the mean Q too. NaN weights make them NaN."""
    replay = ring.add(replay, rows)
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
        priorities = (losses.errors + LEAST_ERROR) ** agent.settings.priority_exponent
        sampler = sampler.reprioritized(slots, priorities)
        # Each update draws for the next. If it read the sum tree before writing, XLA would copy it.
        return state, sampler, draw(sampler, index + 1), sums + jnp.stack([losses.loss, losses.q])

    state = state._replace(model=state.model.having_seen(rows.observation))
    carry = (state, replay.sampler, draw(replay.sampler, 0), jnp.zeros(2))
    state, sampler, _, sums = jax.lax.fori_loop(0, updates.count, update, carry)
    weights = jnp.concatenate([weight.ravel() for weight in jax.tree.leaves(state.model)])
    return (
        state,
        replay._replace(sampler=sampler),
        jnp.where(jnp.isfinite(weights).all(), sums, jnp.nan),
    )

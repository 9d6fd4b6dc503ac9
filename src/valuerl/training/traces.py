"""Traced returns: windows of the replay are valued once, and dealt out to a block of updates."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from valuerl.agents.agent import Agent, AgentState, Appraisal, Lesson
from valuerl.agents.models import Valuation
from valuerl.arrays import Array
from valuerl.equations import traced_returns
from valuerl.replay.ring import Replay, Ring, Window
from valuerl.settings.resolve import Resolved

MOST_NUMBERS = 2**24  # In one layer of the pass that values a block.


class Deal(NamedTuple):
    """A batch of transitions for each update of a block."""

    states: Int[Array, "updates batch"]  # The slots in which they begin.
    target: Valuation
    real: Bool[Array, "updates batch"]


def block_size(agent: Agent, most: int) -> int:
    """How many updates share one pass."""
    s, spaces = agent.settings, agent.architecture.spaces
    width = max(sum(leaf.width for leaf in spaces.leaves), spaces.actions.size, *s.hidden)
    return max(1, min(most, MOST_NUMBERS // (s.batch_size * width)))


def deal(
    agent: Agent,
    ring: Ring,
    state: AgentState,
    replay: Replay,
    bits: UInt32[Array, "updates batch"],
    noise: Float[Array, "updates n"],
    tolerance: Float[Array, ""],
) -> tuple[AgentState, Deal]:
    starts, _ = replay.sampler.draw(bits.ravel()[: -(-bits.size // ring.n_step)], 0.0)
    window = ring.window(replay, starts)
    states = window.states.ravel()
    action = replay.rows.action[ring.following(states)]
    appraisal = agent.appraise(state, *ring.state(replay.rows, states), action, noise)
    appraisal = jax.tree.map(lambda x: x.reshape(window.states.shape), appraisal)
    if units := state.model.units:
        window = window._replace(reward=window.reward - units.centre)
    target = targets(agent.settings, window, appraisal, tolerance)
    # The windows are random, so one fixed shuffle mixes them as well as a fresh one would.
    order = np.random.default_rng(0).permutation(window.real.size)[: bits.size].reshape(bits.shape)
    dealt = jax.tree.map(lambda x: x.ravel()[order], Deal(window.states[:-1], target, window.real))
    return _recentred(state, dealt)


def targets(
    s: Resolved, window: Window, appraisal: Appraisal, tolerance: Float[Array, ""]
) -> Valuation:
    """A return follows the replay's actions while they are too near the policy's to tell."""
    real, (value, steps_left) = window.real, appraisal.value
    chosen = appraisal.chosen[:-1]
    gap = jnp.where(real, chosen - appraisal.taken[:-1], 0)
    true_gap = (1 - s.advantage_learning) * gap
    errors = window.reward + window.discount * value[1:] - (chosen - true_gap)
    typical_error = jnp.where(real, abs(errors), 0).sum() / real.sum()
    trace = s.trace * real * jnp.exp(-true_gap.clip(0) / (tolerance * typical_error + 1e-30))

    def returns(reward: Array, value: Array) -> Array:
        return jnp.where(real, traced_returns(reward, window.discount, value, trace), 0)

    if steps_left is not None:
        steps_left = returns(jnp.ones(real.shape), steps_left)
    widening = s.advantage_learning * gap.clip(0)
    return Valuation(returns(window.reward, value) - widening, steps_left)


def lesson(
    ring: Ring, replay: Replay, dealt: Deal, index: Int[Array, ""]
) -> tuple[Lesson, Float[Array, " batch"]]:
    """One update's transitions, and their weights."""
    states, target, real = jax.tree.map(lambda x: x[index], dealt)
    action = replay.rows.action[ring.following(states)]
    weights = real / jnp.maximum(real.mean(), 1 / len(real))
    return Lesson(*ring.state(replay.rows, states), action, target), weights


def _recentred(state: AgentState, dealt: Deal) -> tuple[AgentState, Deal]:
    """Move the targets' mean into the rewards' centre, which leaves each whole target as it is.

    A network that had to follow that mean would blur the small differences between actions.
    """
    units, (centred, steps_left) = state.model.units, dealt.target
    if units is None or steps_left is None:
        return state, dealt
    shift = jnp.where(units.centred, centred.sum() / steps_left.sum().clip(1), 0)
    model = replace(state.model, units=replace(units, centre=units.centre + shift))
    target = Valuation(centred - shift * steps_left, steps_left)
    return state._replace(model=model), dealt._replace(target=target)

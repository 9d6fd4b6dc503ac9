"""What learning reads: windows of consecutive steps, and the transitions that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from valuerl.arrays import Array, Mask, Observation
from valuerl.replay.ring import Replay, Ring, Rows
from valuerl.runtime import has_accelerator

# Numbers in the observations of one call. On a CPU its layers then stay in the cache.
MOST_ON_CPU, MOST_ON_GPU = 2**16, 2**24
USUAL_LAYER, FEWEST_STATES = 128, 64


class Batch(NamedTuple):
    observation: Observation
    mask: Mask
    action: Shaped[Array, "batch ..."]
    weight: Float[Array, " batch"]  # Of each sample in the loss.
    reward: Float[Array, " batch"]  # The discounted sum over the window.
    discount: Float[Array, " batch"]  # γ to the window's length, or 0 after a termination.
    next_observation: Observation
    next_mask: Mask


@dataclass(frozen=True)
class Window:
    """Step t leads from state t to state t + 1. Observations are gathered only on demand."""

    reward: Float[Array, "time batch"]
    discount: Float[Array, "time batch"]
    real: Bool[Array, "time batch"]  # False for a reset, and past the newest row.
    slots: Int[Array, "time+1 batch"]  # Of the states.
    ring: Ring
    rows: Rows
    run: int = 1  # For a GRU, this many windows in a row begin at consecutive steps.

    @staticmethod
    def of(
        ring: Ring, replay: Replay, first: Int[Array, " batch"], length: int, run: int = 1
    ) -> "Window":
        """The rows from each of these slots on, across the ends of episodes."""
        rows, ahead = replay.rows, np.arange(-1, length)[:, None]
        slots = ring.shift(first[None], ahead)
        steps = slots[1:]
        real = ~rows.first[steps] & (ahead[1:] <= ring.later_rows(replay, first)[None])
        discount = ring.gamma * ~rows.terminated[steps]
        return Window(rows.reward[steps], discount, real, slots, ring, rows, run)

    def at_states(
        self, function: Callable[[Observation, Mask, Array], Any], times: slice = slice(None)
    ) -> Any:
        """function(observation, mask, action taken) for batches of states, as [time, batch]."""
        slots, run = self.slots[times], 1
        if self.ring.recurrent:  # A window's states share one pass of the GRU.
            slots, run = slots.T, len(slots)

        def of_part(part: Int[Array, " states"]) -> Any:
            return function(*decisions_in(self.ring, self.rows, part, run))

        width = max(USUAL_LAYER, self.ring.spaces.width)
        most = max(FEWEST_STATES, (MOST_ON_GPU if has_accelerator() else MOST_ON_CPU) // width)
        parts = -(-slots.size // most)
        size = -(-slots.size // (parts * run)) * run
        results = jax.lax.map(of_part, jnp.resize(slots, (parts, size)))

        def in_shape(x: Array) -> Array:
            x = x.reshape(-1, *x.shape[2:])[: slots.size].reshape(*slots.shape, *x.shape[2:])
            return x.swapaxes(0, 1) if self.ring.recurrent else x

        return jax.tree.map(in_shape, results)

    def transitions(self, weight: Float[Array, " batch"]) -> Batch:
        """n-step transitions, each cut short at its episode's end or at the newest row."""
        ring, rows, n = self.ring, self.rows, len(self.real)
        ahead = np.arange(n)[:, None]
        steps = jnp.where(self.real, n, ahead).min(0)
        powers = ring.gamma ** np.arange(n + 1, dtype=np.float32)
        reward = (jnp.where(ahead < steps[None], self.reward, 0) * powers[:-1, None]).sum(0)
        last = ring.shift(self.slots[0], steps)
        discount = jnp.where(rows.terminated[last], 0, jnp.asarray(powers)[steps])
        now = decisions_in(ring, rows, self.slots[0], self.run)
        after = ring.state(rows, self.slots[0], self.run, steps, n)
        return Batch(*now, weight, reward, discount, *after)


def decisions_in(
    ring: Ring, rows: Rows, slots: Int[Array, " batch"], run: int = 1
) -> tuple[Observation, Mask, Shaped[Array, "batch ..."]]:
    """The states in these slots, and the actions taken in them."""
    return *ring.state(rows, slots, run), rows.action[ring.shift(slots, 1)]

"""Which rows of the ring to learn from. A slot is `time % length * num_envs + env`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt32

from valuerl.arrays import Array

FANOUT = 16


def put(array: Array, distinct: Int[Array, "..."] | tuple, values: Array) -> Array:
    """If indices might repeat, a GPU writes the rows one by one to stay deterministic."""
    return array.at[distinct].set(values, mode="drop", unique_indices=True)


class Uniform(NamedTuple):
    """A queue of the slots that hold a transition, so that no draw is ever rejected."""

    queue: Int[Array, " slots"]
    queued_before: Int[Array, " length"]  # The value of `head` when each time was added.
    head: Int[Array, ""]
    tail: Int[Array, ""]

    @classmethod
    def empty(cls, length: int, num_envs: int) -> "Uniform":
        zero = jnp.zeros((), jnp.int32)
        return cls(
            jnp.zeros(length * num_envs, jnp.int32), jnp.zeros(length, jnp.int32), zero, zero
        )

    def added(
        self,
        slots: Int[Array, "time envs"],
        real: Bool[Array, "time envs"],
        expired: Int[Array, "stack envs"],
    ) -> "Uniform":
        num_envs, capacity = slots.shape[1], len(self.queue)
        place = self.head + real.ravel().cumsum(dtype=jnp.int32) - real.ravel()
        places = jnp.where(real.ravel(), place % capacity, capacity + np.arange(real.size))
        before = put(self.queued_before, slots[:, 0] // num_envs, place[::num_envs])
        # Until the ring wraps, the time after the expired ones is unwritten, and reads 0.
        oldest = (expired[-1, 0] // num_envs + 1) % len(before)
        return type(self)(
            put(self.queue, places, slots.ravel()),
            before,
            self.head + real.sum(dtype=jnp.int32),
            before[oldest],
        )

    def draw(
        self, bits: UInt32[Array, " batch"], importance_exponent: Float[Array, ""]
    ) -> tuple[Int[Array, " batch"], Float[Array, " batch"]]:
        offset = self.offset(bits, self.head - self.tail)
        return self.queue[(self.tail + offset) % len(self.queue)], jnp.ones(len(bits))

    def offset(self, bits: UInt32[Array, " batch"], size: Int[Array, ""]) -> Int[Array, " batch"]:
        return (bits % size.astype(jnp.uint32)).astype(jnp.int32)

    def reprioritized(
        self, slots: Int[Array, " batch"], priorities: Float[Array, " batch"]
    ) -> "Uniform":
        return self


class Recent(Uniform):
    """A transition's chance is in proportion to its place in the queue."""

    def offset(self, bits: UInt32[Array, " batch"], size: Int[Array, ""]) -> Int[Array, " batch"]:
        return jnp.minimum((jnp.sqrt(bits / 2.0**32) * size).astype(jnp.int32), size - 1)


class Prioritized(NamedTuple):
    """A sum tree with 16 children a node. Draws and updates cost O(log n)."""

    levels: tuple[Float[Array, "nodes 16"], ...]  # The leaves first, the root's children last.
    highest: Float[Array, ""]

    @staticmethod
    def empty(length: int, num_envs: int) -> "Prioritized":
        nodes = [-(-length * num_envs // FANOUT)]
        while nodes[-1] > 1:
            nodes.append(-(-nodes[-1] // FANOUT))
        return Prioritized(tuple(jnp.zeros((n, FANOUT)) for n in nodes), jnp.ones((), jnp.float32))

    def added(
        self,
        slots: Int[Array, "time envs"],
        real: Bool[Array, "time envs"],
        expired: Int[Array, "stack envs"],
    ) -> "Prioritized":
        priorities = jnp.concatenate([real * self.highest, jnp.zeros(expired.shape)])
        return self.reprioritized(jnp.concatenate([slots, expired]).ravel(), priorities.ravel())

    def draw(
        self, bits: UInt32[Array, " batch"], importance_exponent: Float[Array, ""]
    ) -> tuple[Int[Array, " batch"], Float[Array, " batch"]]:
        """Slots in proportion to their priority, and importance weights with a maximum of 1."""
        running_sum = np.triu(np.ones((FANOUT, FANOUT), np.float32))
        mass = bits * (self.levels[-1].sum() / 2.0**32)
        node = jnp.zeros(len(bits), jnp.int32)
        for level in reversed(self.levels):
            children = level[node]
            before = jnp.matmul(children, running_sum, precision="highest") - children
            # The last child that starts at or below the mass. Rounding never picks an empty one.
            reached = (children > 0) & (before <= mass[:, None])
            child = jnp.where(reached, np.arange(FANOUT)[None], 0).max(-1)
            mass = (mass - jnp.take_along_axis(before, child[:, None], -1)[:, 0]).clip(0)
            node = node * FANOUT + child
        priority = self.levels[0][node // FANOUT, node % FANOUT]
        return node, (priority.min() / priority) ** importance_exponent

    def reprioritized(
        self, slots: Int[Array, " batch"], priorities: Float[Array, " batch"]
    ) -> "Prioritized":
        levels, node, sums = [], slots, priorities
        for level in self.levels:
            # Nodes repeat. Unlike `set`, these two give one result in any order.
            cell = node // FANOUT, node % FANOUT
            levels.append(level.at[cell].min(0).at[cell].max(sums))
            node = node // FANOUT
            # Summed afresh and in a fixed order: the tree depends on its leaves alone.
            sums = levels[-1][node]
            while sums.shape[1] > 1:
                sums = jnp.add(*jnp.split(sums, 2, axis=1))
            sums = sums[:, 0]
        return Prioritized(tuple(levels), jnp.maximum(self.highest, priorities.max()))

"""One [time, env] ring that stores each observation once.

A row is what one step brought: the action that led to it, the reward and the new observation. An
episode's first row has only the observation. Every other row ends one transition, which began in
the row before. Successors and frame stacks are gathered when sampling.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from valuerl.arrays import Array, Observation
from valuerl.replay.samplers import Prioritized, Uniform, put
from valuerl.spaces.described import Spaces, Step
from valuerl.spaces.history import History


class Rows(NamedTuple):
    action: Shaped[Array, "..."]
    reward: Float[Array, "*rows"]
    terminated: Bool[Array, "*rows"]
    first: Bool[Array, "*rows"]
    observation: Observation
    mask: Bool[Array, "*rows flags"] | None

    @staticmethod
    def of(action: Array, steps: Step, clip_rewards: bool = False) -> "Rows":
        reward = (steps.reward.clip(-1, 1) if clip_rewards else steps.reward).astype(np.float32)
        return Rows(action, reward, steps.terminated, steps.first, steps.observation, steps.mask)


class Replay(NamedTuple):
    rows: Rows  # Each array is [length × num_envs, ...].
    time: Int[Array, ""]  # Rows that each environment has added so far.
    sampler: Uniform | Prioritized


@dataclass(frozen=True)
class Ring:
    spaces: Spaces
    size: int
    num_envs: int
    gamma: float = 0.99
    sampler: type[Uniform | Prioritized] = Uniform
    recall: int = 0  # The steps in a state's history, with its own. 0 without memory.
    recurrent: bool = False  # Then consecutive states share one history.

    @property
    def frames(self) -> int:
        return max(leaf.shape[0] if leaf.stacked else 1 for leaf in self.spaces.leaves)

    @property
    def stack(self) -> int:
        """The rows that one state is made of."""
        return self.frames + max(0, self.recall - 1)

    @property
    def length(self) -> int:
        """The oldest `stack` times only serve as the past of later transitions."""
        return math.ceil(self.size / self.num_envs) + self.stack

    @property
    def nbytes(self) -> int:
        row = sum(array.nbytes for array in jax.tree.leaves(self.blank_rows(1)))
        return self.length * self.num_envs * (row + 5)  # The sampler needs up to 5 bytes a row.

    def blank_rows(self, *shape: int) -> Rows:
        steps = self.spaces.blank_step(*shape, stored=True)
        return Rows.of(self.spaces.blank_action(*shape), steps)

    def empty(self) -> Replay:
        slots = self.length * self.num_envs
        rows = jax.tree.map(lambda x: jnp.zeros((slots, *x.shape[1:]), x.dtype), self.blank_rows(1))
        sampler = self.sampler.empty(self.length, self.num_envs)
        return Replay(rows, jnp.zeros((), jnp.int32), sampler)

    def slots(self, times: Int[Array, " time"]) -> Int[Array, "time envs"]:
        return (times % self.length * self.num_envs)[:, None] + np.arange(self.num_envs)[None]

    def add(self, replay: Replay, new: Rows, place: tuple[int, ...] = ()) -> Replay:
        """Append rows of shape [time, env]. Where `replay.rows` are many runs', at this place."""
        time = replay.time + len(new.first)
        slots = self.slots(replay.time + jnp.arange(len(new.first)))
        expired = self.slots(time + jnp.arange(self.stack))
        rows = jax.tree.map(lambda old, x: put(old, (*place, slots), x), replay.rows, new)
        return Replay(rows, time, replay.sampler.added(slots, ~new.first, expired))

    def later_rows(self, replay: Replay, slot: Int[Array, " batch"]) -> Int[Array, " batch"]:
        return (replay.time - 1 - slot // self.num_envs) % self.length

    def shift(self, slot: Int[Array, "*batch"], steps: Array) -> Int[Array, "*batch"]:
        return (slot + steps * self.num_envs) % (self.length * self.num_envs)

    def state(
        self,
        rows: Rows,
        slot: Int[Array, " batch"],
        run: int = 1,
        later: Int[Array, " batch"] | int = 0,
        most_later: int = 0,
    ) -> tuple[Observation, Array | None]:
        """The states that lie `later` than these slots, which come in consecutive runs."""
        own = self.shift(slot, later) if most_later else slot
        observation = self._observation(rows, own)
        if self.recurrent:
            length, order = self.recall + run - 1 + most_later, np.arange(len(slot))
            places = order // run * length + self.recall - 1 + order % run + later
            observation += (self._history(rows, slot[::run], length)._replace(places=places),)
        elif self.recall:
            observation += (self._history(rows, own, self.recall),)
        return observation, None if rows.mask is None else rows.mask[own]

    def _history(self, rows: Rows, slot: Int[Array, " runs"], length: int) -> History:
        slots = self.shift(slot[:, None], 1 - self.recall + np.arange(length)[None])
        flat = self._observation(rows, slots.ravel())
        observation = tuple(x.reshape(*slots.shape, *x.shape[1:]) for x in flat)
        follows = (~rows.first[slots]).astype(np.float32)
        return History(observation, rows.action[slots], rows.reward[slots], follows)

    def _observation(self, rows: Rows, slot: Int[Array, " batch"]) -> Observation:
        return tuple(
            self._stacked(array, rows.first, slot) if leaf.stacked else array[slot]
            for leaf, array in zip(self.spaces.leaves, rows.observation, strict=True)
        )

    def _stacked(
        self, frames: Shaped[Array, "slots h w"], first: Bool[Array, " slots"], slot: Array
    ) -> Shaped[Array, "batch stack h w"]:
        window = self.shift(slot[:, None], np.arange(1 - self.frames, 1)[None])
        place = np.arange(self.frames)[None]
        episode_start = jnp.where(first[window], place, 0).max(-1, keepdims=True)
        return jnp.where((place >= episode_start)[..., None, None], frames[window], 0)

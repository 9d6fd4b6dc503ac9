"""The compiled half of a round: store what was collected, then make the updates that are due."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.learning import Lesson, Losses, Now, State
from valuerl.arrays import Array
from valuerl.networks.products import precision
from valuerl.networks.pytree import trainable
from valuerl.networks.scaling import Horizon
from valuerl.replay.ring import Replay, Ring, Rows
from valuerl.replay.samplers import Prioritized, Recent, Uniform
from valuerl.replay.sources import Bits, Replayed, Rollout, StepSource
from valuerl.replay.windows import Window, decisions_in
from valuerl.settings.schema import Resolved
from valuerl.training import schedules
from valuerl.training.units import having_seen, recentred

LEAST_ERROR = 1e-6  # Keeps every transition's priority above 0.
GRU_RUN = 32  # Consecutive transitions in a batch, which share the cost of their history.
Sums = Float[Array, " figures"]  # Over the updates: the loss, the mean Q, and the algorithm's own.


class Updates(NamedTuple):
    """The inputs of a round's updates. Only the first `count` rows are used."""

    count: Int[Array, ""]
    now: Now
    bits: Bits
    horizon: Horizon

    def at(self, index: Array) -> Now:
        return jax.tree.map(lambda x: x[index], self.now)


@dataclass(frozen=True)
class Learner:
    algorithm: Algorithm
    figures: tuple[str, ...] = ()  # The names of the algorithm's own.
    logged: int = 0  # The rows of a log, which the replay holds beside its `replay_size`.

    @cached_property
    def source(self) -> StepSource:
        s, spaces = self.algorithm.settings, self.algorithm.spaces
        memory = s.recall, s.memory == "gru"
        if self.algorithm.source == "rollout":
            size = s.round_length * s.num_envs
            return Rollout(Ring(spaces, size, s.num_envs, s.gamma, Uniform, *memory))
        # No larger than the budget can fill, though half of the rows could be resets.
        most_rows = 2 * (max(s.steps, s.steps_cap) + (s.round_length + 1) * s.num_envs)
        size = min(s.replay_size, 1 << most_rows.bit_length())  # Like budgets share a compilation.
        sampler = Prioritized if s.prioritized else Recent if s.favor_recent else Uniform
        lanes = s.num_envs + s.log_lanes
        size = (0 if s.offline else size * lanes // s.num_envs) + self.logged
        ring = Ring(spaces, size, lanes, s.gamma, sampler, *memory)
        return Replayed(ring, s.n_step)

    @property
    def ring(self) -> Ring:
        return self.source.ring

    @property
    def takes_lessons(self) -> bool:
        has_returns = type(self.algorithm).returns is not Algorithm.returns
        is_fresh = self.algorithm.source == "rollout"
        return has_returns and (is_fresh or self.algorithm.settings.trace > 0)

    @property
    def run(self) -> int:
        if self.takes_lessons or not self.ring.recurrent:
            return self.source.run
        return min(GRU_RUN, max(1, self.algorithm.settings.batch_size // 4))

    def plan(
        self,
        s: Resolved,
        due: range,
        new_steps: int,
        noise: int,
        horizon: Horizon,
        rng: np.random.Generator,
    ) -> Updates:
        most = math.ceil(s.round_length * s.num_envs / s.steps_per_update) + 1
        bits = self.source.bits(rng, (most, s.batch_size), new_steps)
        now = schedules.for_updates(s, due.start, most, noise, rng)
        return Updates(np.int32(len(due)), now, bits, horizon)

    def store(
        self, state: State, replay: Replay, rows: Rows, horizon: Horizon, has_learned: Array
    ) -> tuple[State, Replay]:
        replay = self.ring.add(replay, rows)
        return having_seen(self.algorithm, state, rows, horizon, has_learned), replay

    def store_and_learn(
        self, state: State, replay: Replay, rows: Rows | None, updates: Updates
    ) -> tuple[State, Replay, Sums]:
        """NaN weights make the sums NaN too."""
        if rows is not None:
            has_learned = updates.now.number[0] > 0
            state, replay = self.store(state, replay, rows, updates.horizon, has_learned)
        learn = self._in_blocks if self.takes_lessons else self._one_by_one
        with precision(self.algorithm.settings.precision):
            state, replay, sums = learn(state, replay, updates, jnp.zeros(2 + len(self.figures)))
        weights = jnp.concatenate(
            [weight.ravel() for weight in jax.tree.leaves(trainable(state.model))]
        )
        return state, replay, jnp.where(jnp.isfinite(weights).all(), sums, jnp.nan)

    def batch(self, state: State, replay: Replay, slots: Array, weight: Array) -> Any:
        """For a GRU, each of the slots stands for a run of steps."""
        size, run = self.algorithm.settings.batch_size, self.run
        if run > 1:
            ahead, firsts = np.arange(size) % run, jnp.repeat(slots, run)[:size]
            slots = self.ring.shift(firsts, ahead)
            real = ~replay.rows.first[slots] & (ahead <= self.ring.later_rows(replay, firsts))
            weight = jnp.repeat(weight, run)[:size] * _weight_of(real)
        window = Window.of(self.ring, replay, slots, self.source.window_length, run)
        return self.algorithm.batch_of(state, self._rewarded(state, window), weight)

    def deal(self, state: State, replay: Replay, bits: Bits, now: Now) -> tuple[State, Any]:
        """Value a block's windows in one pass, and deal their steps out to its updates."""
        window, places = self.source.deal(replay, bits)
        target = self.algorithm.returns(state, self._rewarded(state, window), now)
        steps = window.slots[:-1], window.real, target
        slots, real, target = jax.tree.map(lambda x: x.ravel()[places], steps)
        state, target = recentred(state, target)
        return state, (slots, real, target)

    def lesson(self, replay: Replay, dealt: Any, index: Array) -> Lesson:
        slots, real, target = jax.tree.map(lambda x: x[index], dealt)
        decisions = decisions_in(self.ring, replay.rows, slots, self.run)
        after, _ = self.ring.state(replay.rows, self.ring.shift(slots, 1), self.run)
        return Lesson(*decisions, _weight_of(real), target, after)

    def _rewarded(self, state: State, window: Window) -> Window:
        return replace(window, reward=self.algorithm.rewards(state, window))

    def _one_by_one(
        self, state: State, replay: Replay, updates: Updates, sums: Sums
    ) -> tuple[State, Replay, Sums]:
        def draw(sampler: Any, index: Array) -> tuple[Array, Array]:
            return sampler.draw(
                updates.bits[index, :: self.run], updates.now.importance_exponent[index]
            )

        def update(index: Array, carry: Any) -> Any:
            state, sampler, (slots, weight), sums = carry
            batch = self.batch(state, replay, slots, weight)
            state, losses = self.algorithm.update(state, batch, updates.at(index))
            errors = jnp.sqrt(abs(losses.td)) if losses.errors is None else losses.errors
            if self.run > 1:  # A run is drawn by its first step, and for its largest error.
                weight, runs = batch.weight, np.arange(len(errors)) // self.run
                errors = jax.ops.segment_max(errors * (weight > 0), runs, len(slots))
            priorities = (errors / state.model.scale + LEAST_ERROR) ** exponent
            sampler = sampler.reprioritized(slots, priorities)
            # Each update draws for the next. Were the tree read before writing, XLA would copy it.
            return state, sampler, draw(sampler, index + 1), sums + self._logged(losses, weight)

        exponent = self.algorithm.settings.priority_exponent
        carry = (state, replay.sampler, draw(replay.sampler, 0), sums)
        state, sampler, _, sums = jax.lax.fori_loop(0, updates.count, update, carry)
        return state, replay._replace(sampler=sampler), sums

    def _in_blocks(
        self, state: State, replay: Replay, updates: Updates, sums: Sums
    ) -> tuple[State, Replay, Sums]:
        most = len(updates.bits)
        size = self.source.block_size(*updates.bits.shape)

        def block(number: Array, carry: tuple[State, Sums]) -> tuple[State, Sums]:
            first = number * size
            own = (first + np.arange(size)) % most
            now = updates.at(first)._replace(noise=updates.now.noise[own])
            state, dealt = self.deal(carry[0], replay, updates.bits[own], now)

            def update(index: Array, carry: tuple[State, Sums]) -> tuple[State, Sums]:
                lesson = self.lesson(replay, dealt, index - first)
                state, losses = self.algorithm.update(carry[0], lesson, updates.at(index))
                return state, carry[1] + self._logged(losses, lesson.weight)

            stop = jnp.minimum(first + size, updates.count)
            return jax.lax.fori_loop(first, stop, update, (state, carry[1]))

        state, sums = jax.lax.fori_loop(0, -(-updates.count // size), block, (state, sums))
        return state, replay, sums

    def _logged(self, losses: Losses, weight: Array) -> Sums:
        own = (losses.figures.get(name, jnp.nan) for name in self.figures)
        return jnp.array([(weight * losses.td).mean(), losses.q.mean(), *own], jnp.float32)


def _weight_of(real: Bool[Array, " batch"]) -> Float[Array, " batch"]:
    return real / jnp.maximum(real.mean(), 1 / len(real))

"""One run's replay, read and written where it lies: a copy of it would not fit on a full GPU."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from valuerl.replay.ring import Replay, Ring, Rows
from valuerl.runtime import has_accelerator
from valuerl.training.trainer import Trainer

Slots = Int[np.ndarray, "time envs"]
Place = tuple[int, ...]


@dataclass(frozen=True)
class RunReplay:
    trainer: Trainer
    run: int

    @property
    def ring(self) -> Ring:
        return self.trainer.learner.ring

    @property
    def held_times(self) -> range:
        time = int(self.trainer.axis.pick(self._every.time, self.run))
        return range(max(0, time - self.ring.length), time)

    @property
    def sampler(self) -> Any:
        return self.trainer.axis.pick(self._every.sampler, self.run)

    def rows(self, times: range, most: int) -> Rows:
        """As [time, env] on the host. `most` times are gathered, so that it compiles once."""
        slots = self.ring.slots(np.array(times))
        if not self._place and not has_accelerator():
            return jax.tree.map(lambda x: np.from_dlpack(x)[slots], self._every.rows)
        slots = np.resize(slots, (min(most, self.ring.length), self.ring.num_envs))
        rows = _gathered(self._every.rows, self._place, slots)
        return jax.tree.map(lambda x: np.asarray(x)[: len(times)], rows)

    def begin_at(self, time: int) -> None:
        """For an empty replay."""
        times = self.trainer.axis.put(self._every.time, self.run, np.int32(time))
        self._keep(self._every._replace(time=times))

    def add(self, rows: Rows) -> None:
        self._keep(self._added(self._every, self._place, rows))

    def prioritize(self, slots: Slots, priorities: Float[np.ndarray, "..."], highest: Any) -> None:
        own = _reprioritized(self.sampler, slots.ravel(), priorities.ravel())
        own = own._replace(highest=highest)
        samplers = self.trainer.axis.put(self._every.sampler, self.run, own)
        self._keep(self._every._replace(sampler=samplers))

    @property
    def _every(self) -> Replay:
        self.trainer.settle()
        return self.trainer.state.replay

    @property
    def _place(self) -> Place:
        return self.trainer.axis.place(self.run)

    def _keep(self, every: Replay) -> None:
        """After each change, so that this run's error can't lose the others' replays."""
        self.trainer.state = self.trainer.state._replace(replay=every)

    @cached_property
    def _added(self) -> Any:
        def added(every: Replay, place: Place, new: Rows) -> Replay:
            own = Replay(every.rows, *jax.tree.map(lambda x: x[place], every[1:]))
            own = self.ring.add(own, new, place)
            rest = jax.tree.map(lambda x, part: x.at[place].set(part), every[1:], own[1:])
            return Replay(own.rows, *rest)

        return jax.jit(added, donate_argnums=0)


@jax.jit
def _gathered(rows: Rows, place: Place, slots: Slots) -> Rows:
    return jax.tree.map(lambda x: x[*place, slots], rows)


@jax.jit
def _reprioritized(sampler: Any, slots: Any, priorities: Any) -> Any:
    return sampler.reprioritized(slots, priorities)

"""Where a round's updates find their steps: anywhere in the replay, or in the newest rollout."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int, UInt32

from valuerl.arrays import Array
from valuerl.replay.ring import Replay, Ring
from valuerl.replay.windows import Window

MOST_VALUED = 2**17  # States in one block, whose targets age until it ends.
Bits = UInt32[Array, "updates batch"]  # What the ring's sampler turns into slots.
Deal = tuple[Window, Int[Array, "updates batch"]]  # Each update's steps, as places in the window.


@dataclass(frozen=True)
class Replayed:
    ring: Ring
    window_length: int

    @property
    def run(self) -> int:
        """How many consecutive steps an update is dealt together."""
        return self.window_length if self.ring.recurrent else 1

    def bits(self, rng: np.random.Generator, shape: tuple[int, int], new_steps: int) -> Bits:
        return rng.integers(2**32, size=shape, dtype=np.uint32)

    def block_size(self, updates: int, batch: int) -> int:
        """How many updates share one pass. The last row is a spare that few rounds need."""
        return max(1, min(updates - 1, MOST_VALUED // batch))

    def deal(self, replay: Replay, bits: Bits) -> Deal:
        if self.ring.recurrent:
            firsts, _ = replay.sampler.draw(bits[:, :: self.run].ravel(), 0.0)
            window = Window.of(self.ring, replay, firsts, self.window_length)
            columns = np.arange(len(firsts)).reshape(len(bits), -1)
            return window, _down(columns, window, bits.shape[1])
        firsts, _ = replay.sampler.draw(bits.ravel()[: -(-bits.size // self.window_length)], 0.0)
        window = Window.of(self.ring, replay, firsts, self.window_length)
        # The windows are random, so one fixed shuffle mixes them as well as a fresh one would.
        order = np.random.default_rng(0).permutation(window.real.size)
        return window, order[: bits.size].reshape(bits.shape)


@dataclass(frozen=True)
class Rollout:
    """The ring holds one round, and the updates pass over its steps in shuffled epochs."""

    ring: Ring
    window_length = 1

    @property
    def run(self) -> int:
        return self.ring.length - self.ring.stack if self.ring.recurrent else 1

    def bits(self, rng: np.random.Generator, shape: tuple[int, int], new_steps: int) -> Bits:
        steps = np.arange(max(1, new_steps), dtype=np.uint32)
        epochs = np.tile(steps, (-(-shape[0] * shape[1] // len(steps)), 1))
        return np.resize(rng.permuted(epochs, axis=1), shape)

    def block_size(self, updates: int, batch: int) -> int:
        return updates

    def deal(self, replay: Replay, bits: Bits) -> Deal:
        ring, length = self.ring, self.ring.length - self.ring.stack
        (firsts,) = ring.slots((replay.time - length)[None])
        slots, _ = replay.sampler.draw(bits.ravel(), 0.0)
        places = ring.shift(slots - firsts[0], 0)
        window, places = Window.of(ring, replay, firsts, length), places.reshape(bits.shape)
        if ring.recurrent:
            return window, _down(places[:, :: self.run] % ring.num_envs, window, bits.shape[1])
        return window, places


def _down(
    columns: Int[Array, "updates runs"], window: Window, batch: int
) -> Int[Array, "updates batch"]:
    """The places of these columns' steps, each column in the order of time."""
    time, width = window.real.shape
    places = columns[:, :, None] + width * np.arange(time)[None, None]
    return places.reshape(len(columns), -1)[:, :batch]


StepSource = Replayed | Rollout

"""From a history to network inputs: a window of steps side by side, or a sequence for a GRU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from valuerl.arrays import Array, Observation
from valuerl.networks.inputs import Inputs, Sequence, as_vector
from valuerl.networks.pytree import pytree
from valuerl.networks.scaling import Scaler
from valuerl.spaces.described import Spaces
from valuerl.spaces.history import History
from valuerl.spaces.observations import Leaf


@pytree
class Recall:
    """Scales what memory adds to the observations.

    That includes each vector's latest change. It is often tiny beside the vector, and a network
    would take long to find a speed in the difference of two inputs.
    """

    reward: Scaler
    changes: tuple[Scaler | None, ...]

    @staticmethod
    def create(leaves: tuple[Leaf, ...], with_changes: bool) -> Any:
        moving = (with_changes and leaf.kind == "vector" for leaf in leaves)
        scalers = (
            Scaler.create(x.width) if m else None for x, m in zip(leaves, moving, strict=True)
        )
        return Recall(Scaler.create(1), tuple(scalers))

    @property
    def change_width(self) -> int:
        return sum(scaler.mean.size for scaler in self.changes if scaler)

    def updated(
        self,
        leaves: tuple[Leaf, ...],
        observation: Observation,
        reward: Float[Array, "time envs"],
        first: Bool[Array, "time envs"],
    ) -> Any:
        def counted(leaf: Leaf, scaler: Scaler | None, rows: Array) -> Scaler | None:
            if scaler is None or len(rows) < 2:
                return scaler
            change = as_vector(leaf, rows[1:]) - as_vector(leaf, rows[:-1])
            return scaler.updated(change * ~first[1:].reshape(-1, 1))

        changes = tuple(map(counted, leaves, self.changes, observation))
        return Recall(self.reward.updated(reward.reshape(-1, 1)), changes)

    def window(
        self, spaces: Spaces, encode: Callable[[Observation], Inputs], history: History
    ) -> Inputs:
        """Steps from before the episode are zeros."""
        steps, n = self._steps(spaces, encode, history), history.follows.shape[1]
        later_starts = (1 - history.follows) @ np.tri(n, k=-1, dtype=np.float32)
        belongs = (later_starts == 0).astype(np.float32)

        def own(x: Array) -> Array:
            return (x * belongs.reshape(-1, *[1] * (x.ndim - 1))).reshape(-1, n, *x.shape[1:])

        vectors = [own(x).reshape(-1, n * x.shape[1]) for x in steps.vectors]
        images = [
            own(x).transpose(0, 2, 3, 1, 4).reshape(-1, *x.shape[1:3], n * x.shape[3])
            for x in steps.images
        ]
        latest = self._changes(spaces, history, slice(-1, None), slice(-2, -1))
        return Inputs((*vectors, *latest), tuple(images), steps.whole, belongs)

    def sequence(
        self, spaces: Spaces, encode: Callable[[Observation], Inputs], history: History
    ) -> Inputs:
        """A run's first step only serves to tell the second one's change."""
        later = slice(1, None)
        steps = self._steps(spaces, encode, _at(history, later))
        changes = self._changes(spaces, history, later, slice(None, -1))
        steps = steps._replace(vectors=(*steps.vectors, *changes))
        if history.places is None:  # While acting, a run is two steps.
            return steps
        places = history.places - history.places // history.follows.shape[1] - 1
        now = jax.tree.map(lambda x: x[places], steps)
        return now._replace(sequence=Sequence(steps, history.follows[:, later], places))

    def _steps(
        self, spaces: Spaces, encode: Callable[[Observation], Inputs], history: History
    ) -> Inputs:
        """Each step's observation, and beside it what led there."""
        observation, action = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), history[:2])
        follows, reward = history.follows.reshape(-1, 1), history.reward.reshape(-1, 1)
        led = [spaces.actions.features(action) * follows, self.reward(reward) * follows, follows]
        inputs = encode(observation)
        return inputs._replace(vectors=(*inputs.vectors, *led))

    def _changes(self, spaces: Spaces, history: History, now: slice, before: slice) -> list[Array]:
        return [
            scaler(as_vector(leaf, x[:, now]) - as_vector(leaf, x[:, before]))
            * history.follows[:, now].reshape(-1, 1)
            for leaf, scaler, x in zip(
                spaces.leaves, self.changes, history.observation, strict=True
            )
            if scaler
        ]


def windowed(leaf: Leaf, steps: int) -> Leaf:
    """An image with the channels of all the steps, or a vector with the values of all."""
    if leaf.kind != "image":
        return replace(leaf, kind="vector", shape=(steps * leaf.width,))
    axes = (0, *(axis + 1 for axis in leaf.channel_axes))
    return replace(leaf, shape=(steps, *leaf.shape), channel_axes=axes)


def _at(history: History, times: slice) -> History:
    return History(*jax.tree.map(lambda x: x[:, times], history[:4]))

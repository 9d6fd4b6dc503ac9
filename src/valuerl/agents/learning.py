"""What an update takes and gives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int, Shaped, UInt32

from valuerl.agents.models import Valuation
from valuerl.arrays import Array, Mask, Observation
from valuerl.networks.network import Network

PerSample = Float[Array, " batch"]


class State(NamedTuple):
    """All that learning changes. Checkpoints hold the whole tree, and the policy is its model."""

    model: Any
    targets: tuple[Network, ...]  # Of the critics.
    optimizer: Any
    extra: Any = None  # An algorithm's own arrays, in any tree.


class Now(NamedTuple):
    """An update's schedules and random numbers. The host works them out, a round at a time."""

    number: Int[Array, ""]  # Of updates that fell due before this one.
    learning_rate: Float[Array, ""]
    copy_target: Bool[Array, ""]
    trace_tolerance: Float[Array, ""]
    importance_exponent: Float[Array, ""]
    noise: Float[Array, " n"]  # As many Gaussian numbers as the algorithm's `noise_size`.
    key_data: UInt32[Array, "2"]

    @property
    def key(self) -> Array:
        return jax.random.wrap_key_data(self.key_data, impl="threefry2x32")


class Lesson(NamedTuple):
    """In place of a `Batch`: steps whose targets the algorithm's `returns` has worked out."""

    observation: Observation
    mask: Mask
    action: Shaped[Array, "batch ..."]
    weight: PerSample
    target: Valuation
    next_observation: Observation = ()


class Losses(NamedTuple):
    td: PerSample  # In the units of the rewards. This is the loss in the log.
    q: PerSample
    errors: PerSample | None = None  # For priorities. By default the root of `td`.
    other: PerSample | float = 0.0  # Without units, such as an actor's loss.
    figures: dict[str, Float[Array, ""]] = {}  # noqa: RUF012 (More columns for the log.)


def of_action(values: Float[Array, "actions ..."], action: Array) -> Float[Array, "..."]:
    """values[action], with a gradient that is a select and not a slow scatter."""
    chosen = (jnp.arange(len(values)) == action).reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(chosen, values, 0).sum(0)


def of_parts(values: Float[Array, "batch ... actions"], action: Array) -> PerSample:
    """Each sample's value of its action, summed over the parts if they are factored."""
    chosen = jax.nn.one_hot(action, values.shape[-1], dtype=bool)
    return jnp.where(chosen, values, 0).reshape(len(values), -1).sum(1)

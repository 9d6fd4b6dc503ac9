"""The acting half of a round, as both drivers see it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped, UInt32

from valuerl.agents import memory
from valuerl.agents.algorithm import Algorithm
from valuerl.agents.models import Acted, Exploration, Model
from valuerl.arrays import Array, Mask, Observation
from valuerl.seeds import Stream, generator
from valuerl.spaces.described import Step
from valuerl.training import schedules


class Trajectory(NamedTuple):
    action: Shaped[np.ndarray, "time envs ..."]  # The one that led to the step.
    entropy: Float[np.ndarray, "time envs"]
    greedy: Bool[np.ndarray, "time envs"]
    steps: Step


class Request(NamedTuple):
    """All that one run needs to collect a round."""

    actor: Model
    # ε, the temperature and the noise, in one array: each transfer has a cost.
    exploration: Float[Array, "time envs n"]
    key_data: UInt32[Array, "2"]  # For an environment in JAX.
    steps: int  # Before this round.
    cut: Sequence[int] = ()  # The environments that begin a new episode first.


class Collector(Protocol):
    """It acts for every run on the axis. A run is known by its place there."""

    def join(self, run: int, own: Algorithm, source: Any, closing: ExitStack) -> None: ...

    def collect(self, requests: Mapping[int, Request]) -> dict[int, Trajectory | Exception]: ...

    def snapshot(self, run: int) -> dict[str, np.ndarray]: ...

    def restore(self, run: int, snapshot: dict[str, np.ndarray], position: int) -> int:
        """Returns how many episodes could not be continued."""

    def restart(self, run: int, position: int) -> None:
        """Begin new episodes, from seeds that the run has not used."""


def request(algorithm: Algorithm, model: Model, round_number: int, steps: int) -> Request:
    s = algorithm.settings
    rng = generator(s.seed, Stream.ACTING, round_number)
    actor = algorithm.acting_model(model, round_number, rng)
    noise = actor.draw_noise(rng, s.round_length, s.num_envs)
    exploration = np.empty((*noise.shape[:2], 2 + noise.shape[2]), np.float32)
    clock = steps + np.arange(s.round_length, dtype=np.float64) * s.num_envs
    exploration[..., :2] = schedules.exploration(algorithm, clock)[:, None]
    exploration[..., 2:] = noise
    return Request(actor, exploration, rng.integers(2**32, size=2).astype(np.uint32), steps)


def first_carried(algorithm: Algorithm) -> Any:
    """For each environment."""
    size = algorithm.settings.num_envs
    return jax.tree.map(lambda x: jnp.repeat(jnp.asarray(x)[None], size, 0), algorithm.carried())


def first_kept(algorithm: Algorithm) -> Any:
    """All that lasts from one step to the next: what the algorithm carries, and any memory."""
    if not algorithm.settings.memory:
        return first_carried(algorithm)
    rng = np.random.default_rng(0)
    actor = algorithm.acting_model(algorithm.create_model(rng), 0, rng)
    return first_carried(algorithm), memory.empty(actor, algorithm.settings.num_envs)


def unpacked(exploration: Float[Array, "envs n"], carried: Any) -> Exploration:
    return Exploration(exploration[:, :1], exploration[:, 1:2], exploration[:, 2:], carried)


def act(
    algorithm: Algorithm,
    actor: Model,
    observation: Observation,
    mask: Mask,
    first: Bool[Array, " envs"] | None,
    reward: Float[Array, " envs"] | None,
    exploration: Float[Array, "envs n"],
    kept: Any,
) -> Acted:
    """Its `carried` is what is `kept` for the next step."""
    if not algorithm.settings.memory:
        return _act(algorithm, actor, observation, mask, first, exploration, kept)
    seen = memory.advanced(actor, kept[1], observation, reward, first)
    acted = _act(algorithm, *memory.recalled(actor, seen), mask, first, exploration, kept[0])
    seen = memory.having_taken(actor.architecture, seen, acted.action)
    return acted._replace(carried=(acted.carried, seen))


def _act(
    algorithm: Algorithm,
    actor: Model,
    observation: Observation,
    mask: Mask,
    first: Bool[Array, " envs"] | None,
    exploration: Float[Array, "envs n"],
    carried: Any,
) -> Acted:
    """The algorithm's action, with whatever it left out filled in."""
    if first is not None:
        carried = jax.tree.map(
            partial(jax.vmap(jnp.where), first), first_carried(algorithm), carried
        )
    acted = algorithm.act(actor, observation, mask, unpacked(exploration, carried))
    if acted.entropy is None:
        acted = acted._replace(entropy=jnp.full(len(exploration), jnp.nan))
    if acted.greedy is None and algorithm.spaces.actions.kind == "discrete":
        is_best = acted.action == actor.best_action(observation, mask)
        return acted._replace(greedy=is_best.reshape(len(exploration), -1).all(1))
    return (
        acted._replace(greedy=np.zeros(len(exploration), bool)) if acted.greedy is None else acted
    )

"""The driver for environments written in JAX: a round of acting is one `scan`."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from valuerl.agents.agent import Agent
from valuerl.agents.models import Model
from valuerl.arrays import Array, Observation
from valuerl.errors import RunError
from valuerl.networks.pytree import from_named, to_named
from valuerl.seeds import Stream, generator
from valuerl.spaces.described import Step
from valuerl.training.cohort import compile_for_rounds
from valuerl.training.collection import Dials, Trajectory, act


class Carry(NamedTuple):
    state: Any
    observation: Observation  # After an ending, the next episode's first.
    ended: Bool[Array, " envs"]


class CompiledCollector:
    _carry: Carry

    def __init__(self, agent: Agent, env: Any, params: Any) -> None:
        self._agent, self._env, self._params = agent, env, params
        self._spaces, self._size = agent.architecture.spaces, agent.settings.num_envs
        self.restart(0)
        self._round = compile_for_rounds("collect", self._scan)

    def collect(self, actor: Model, dials: Dials, steps: int, key: np.ndarray) -> Trajectory:
        self._carry, on_device = self._round(self._carry, actor, dials, key)
        trajectory = jax.device_get(on_device)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), trajectory.steps)
        if fault := self._spaces.fault(flat):
            raise RunError(f"In the round after step {steps:,}, {fault}.")
        return trajectory._replace(action=trajectory.action.copy())

    def snapshot(self) -> dict[str, np.ndarray]:
        return to_named(self._carry)

    def restore(self, snapshot: dict[str, np.ndarray], position: int) -> int:
        self._carry = from_named(self._carry, snapshot)
        return 0

    def restart(self, position: int) -> None:
        rng = generator(self._agent.settings.seed, Stream.TRAINING_EPISODES, position)
        # Through NumPy, so that no array is weakly typed and the round compiles once.
        self._carry = jax.device_get(jax.jit(self._reset)(rng.integers(2**32, size=2, dtype="u4")))

    def _leaves(self, observation: Any) -> Observation:
        return tuple(
            leaf.stored(leaf.pick(observation).reshape(-1, *leaf.shape))
            for leaf in self._spaces.leaves
        )

    def _reset(self, key: Array) -> Carry:
        keys = jax.random.split(jax.random.wrap_key_data(key), self._size)
        observation, state = jax.vmap(self._env.reset, (0, None))(keys, self._params)
        return Carry(state, self._leaves(observation), jnp.ones(self._size, bool))

    def _scan(
        self, carry: Carry, actor: Model, dials: Dials, key: Array
    ) -> tuple[Carry, Trajectory]:
        keys = jax.random.split(jax.random.wrap_key_data(key), dials.shape[:2])
        return jax.lax.scan(lambda carry, x: self._step(carry, actor, *x), carry, (dials, keys))

    def _step(
        self, carry: Carry, actor: Model, dials: Array, keys: Array
    ) -> tuple[Carry, Trajectory]:
        """gymnax resets in the step that ends an episode. The replay wants a row for each."""
        mask = self._spaces.observed_mask(carry.observation)
        acted = act(self._agent, actor, carry.observation, mask, dials)
        step = jax.vmap(self._env.step, (0, 0, 0, None))
        observation, state, reward, terminated, truncated, info = step(
            keys, carry.state, self._spaces.actions.to_env(acted.action), self._params
        )

        def unless_resetting(stepped: Any, held: Any) -> Any:
            return jax.tree.map(partial(jax.vmap(jnp.where), carry.ended), held, stepped)

        going = ~carry.ended
        row = Step(
            unless_resetting(self._leaves(info["final_observation"]), carry.observation),
            None,
            jnp.where(going, reward.reshape(-1), 0).astype(jnp.float32),
            going & terminated,
            going & truncated,
            carry.ended,
        )
        if (mask := self._spaces.observed_mask(row.observation)) is not None:
            row = row._replace(mask=self._spaces.final_mask(mask, row.terminated, row.truncated))
        state, observation = unless_resetting((state, self._leaves(observation)), carry[:2])
        return Carry(state, observation, row.terminated | row.truncated), Trajectory(*acted, row)

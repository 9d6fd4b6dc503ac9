"""The driver for environments written in JAX: a round of acting is one `scan`."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.models import Model
from valuerl.arrays import Array, Observation
from valuerl.errors import RunError
from valuerl.networks.pytree import from_named, to_named
from valuerl.seeds import Stream, generator
from valuerl.spaces.described import Step
from valuerl.training.axis import RunAxis
from valuerl.training.collection import Request, Trajectory, act, first_kept


class Carry(NamedTuple):
    state: Any
    observation: Observation  # After an ending, the next episode's first.
    ended: Bool[Array, " envs"]
    carried: Any
    reward: Float[Array, " envs"] | None  # For memory.


class CompiledCollector:
    def __init__(self, algorithm: Algorithm, axis: RunAxis, env: Any, params: Any) -> None:
        self._algorithm, self._axis, self._env, self._params = algorithm, axis, env, params
        self._spaces, self._size = algorithm.spaces, algorithm.settings.num_envs
        self._round, self._begin = axis.compile(self._scan), jax.jit(self._reset)
        self._seeds: dict[int, int] = {}
        self._carry: Any = None
        self._first_kept = first_kept(algorithm)

    def join(self, run: int, own: Algorithm, source: object, closing: ExitStack) -> None:
        self._seeds[run] = own.settings.seed
        self.restart(run, 0)

    def collect(self, requests: Mapping[int, Request]) -> dict[int, Trajectory | Exception]:
        inputs = self._axis.stack({run: request[:3] for run, request in requests.items()})
        self._carry, on_device = self._round(self._carry, *inputs)
        every = jax.device_get(on_device)
        return {run: self._checked(self._axis.pick(every, run), x) for run, x in requests.items()}

    def snapshot(self, run: int) -> dict[str, np.ndarray]:
        return to_named(self._axis.pick(self._carry, run))

    def restore(self, run: int, snapshot: dict[str, np.ndarray], position: int) -> int:
        self._carry = self._axis.put(self._carry, run, from_named(self._carry, snapshot))
        return 0

    def restart(self, run: int, position: int) -> None:
        rng = generator(self._seeds[run], Stream.TRAINING_EPISODES, position)
        # Through NumPy, so that no array is weakly typed and the round compiles once.
        carry = jax.device_get(self._begin(rng.integers(2**32, size=2, dtype="u4")))
        self._carry = self._axis.put(self._carry, run, carry)

    def _checked(self, trajectory: Trajectory, request: Request) -> Trajectory | Exception:
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), trajectory.steps)
        if fault := self._spaces.fault(flat):
            return RunError(f"In the round after step {request.steps:,}, {fault}.")
        return trajectory._replace(action=trajectory.action.copy())

    def _leaves(self, observation: Any) -> Observation:
        return tuple(
            leaf.stored(leaf.pick(observation).reshape(-1, *leaf.shape))
            for leaf in self._spaces.leaves
        )

    def _reset(self, key: Array) -> Carry:
        keys = jax.random.split(jax.random.wrap_key_data(key), self._size)
        observation, state = jax.vmap(self._env.reset, (0, None))(keys, self._params)
        ended = jnp.ones(self._size, bool)
        reward = jnp.zeros(self._size) if self._algorithm.settings.memory else None
        return Carry(state, self._leaves(observation), ended, self._first_kept, reward)

    def _scan(
        self, carry: Carry, actor: Model, exploration: Array, key: Array
    ) -> tuple[Carry, Trajectory]:
        keys = jax.random.split(jax.random.wrap_key_data(key), exploration.shape[:2])
        return jax.lax.scan(
            lambda carry, x: self._step(carry, actor, *x), carry, (exploration, keys)
        )

    def _step(
        self, carry: Carry, actor: Model, exploration: Array, keys: Array
    ) -> tuple[Carry, Trajectory]:
        """gymnax resets in the step that ends an episode. The replay wants a row for each."""
        mask = self._spaces.observed_mask(carry.observation)
        seen = carry.observation, mask, None, carry.reward
        acted = act(self._algorithm, actor, *seen, exploration, carry.carried)
        action = self._spaces.actions.structured(self._spaces.actions.to_env(acted.action))
        step = jax.vmap(self._env.step, (0, 0, 0, None))
        observation, state, reward, terminated, truncated, info = step(
            keys, carry.state, action, self._params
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
        carried = unless_resetting(acted.carried, self._first_kept)
        ended = row.terminated | row.truncated
        reward = None if carry.reward is None else row.reward
        return Carry(state, observation, ended, carried, reward), Trajectory(*acted[:3], row)

"""Environments written in JAX, with gymnax's interface."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import jax
import numpy as np

from valuerl.envs.base import Source, time_limit
from valuerl.envs.registered import check_keywords
from valuerl.errors import UsageError, unknown
from valuerl.imports import import_extra, import_user_module
from valuerl.runtime import on_cpu, start_jax

MINATAR_STICKY_ACTIONS = 0.1  # As in MinAtar itself. gymnax leaves them out.


@dataclass(frozen=True)
class GymnaxSource(Source):
    env: Any = None
    params: Any = None


class AsGymnasium(gym.Env):
    """A gymnax environment, one step at a time. A GPU would only slow that down."""

    def __init__(self, env: Any, params: Any, binary: bool) -> None:
        self.action_space = _space(env.action_space(params))
        self.observation_space = _space(env.observation_space(params))
        if binary:  # A byte a cell makes the replay four times smaller.
            self.observation_space = gym.spaces.Box(0, 1, self.observation_space.shape, np.uint8)
        self._env, self._params, self._binary = env, params, binary

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        with on_cpu():
            observation, self._state = _reset(self._env, self._key(), self._params)
        return self._on_host(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        with on_cpu():
            self._state, observation, *rest = _step(
                self._env, self._key(), self._state, action, self._params
            )
        reward, terminated, truncated = (np.asarray(x).item() for x in rest)
        return self._on_host(observation), reward, terminated, truncated, {}

    def _key(self) -> np.ndarray:
        return self.np_random.integers(2**32, size=2, dtype=np.uint32)

    def _on_host(self, observation: Any) -> Any:
        return jax.tree.map(lambda x: np.array(x, np.uint8 if self._binary else None), observation)


@partial(jax.jit, static_argnums=0)
def _reset(env: Any, key: Any, params: Any) -> Any:
    return env.reset(jax.random.wrap_key_data(key), params)


@partial(jax.jit, static_argnums=0)
def _step(env: Any, key: Any, state: Any, action: Any, params: Any) -> Any:
    _, state, *rest, info = env.step(jax.random.wrap_key_data(key), state, action, params)
    return state, info["final_observation"], *rest


def _space(space: Any) -> gym.Space:
    if hasattr(space, "spaces") and isinstance(space.spaces, Mapping):
        return gym.spaces.Dict({key: _space(part) for key, part in space.spaces.items()})
    if hasattr(space, "spaces"):
        return gym.spaces.Tuple(_space(part) for part in space.spaces)
    if hasattr(space, "n"):
        return gym.spaces.Discrete(space.n)
    low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=low.dtype.type)


def gymnax_source(given: Any, kwargs: Mapping[str, Any], sticky: float | None) -> Source:
    """From a gymnax id, `my_module:MyEnv`, a class or function that makes one, or an instance."""
    start_jax()
    gymnax = import_extra("gymnax", "gymnax")
    create = _creator(gymnax, given)
    env = create()
    if not hasattr(env, "default_params"):
        raise UsageError(f"simulator gymnax needs a gymnax environment, and this is {env!r}.")
    fields = [field.name for field in dataclasses.fields(env.default_params)]
    if for_creator := {key: value for key, value in kwargs.items() if key not in fields}:
        check_keywords(type(env), for_creator, *fields)
        env = create(**for_creator)
    params = dataclasses.replace(
        env.default_params, **{k: kwargs[k] for k in kwargs if k in fields}
    )

    name = given if isinstance(given, str) else type(env).__name__
    protocol = f"gymnax's {name}"
    defaults: dict[str, Any] = time_limit(getattr(params, "max_steps_in_episode", None))
    minatar = type(env).__module__.startswith("gymnax.environments.minatar")
    if minatar:
        defaults["sticky_actions"] = sticky = MINATAR_STICKY_ACTIONS if sticky is None else sticky
        protocol += f", sticky actions {sticky:g}"
        env = import_extra("gymnax.wrappers", "gymnax").StickyActionWrapper(env, sticky)
    make = partial(AsGymnasium, env, params, minatar)
    reference = given if isinstance(given, str) else None
    return GymnaxSource(make, name, reference, protocol, None, defaults, env=env, params=params)


def _creator(gymnax: Any, given: Any) -> Callable[..., Any]:
    if not isinstance(given, str):
        return given if isinstance(given, type) or not hasattr(given, "step") else lambda: given
    module, _, name = given.rpartition(":")
    members = vars(import_user_module(module)) if module else {}
    if isinstance(members.get(name), type) and hasattr(members[name], "default_params"):
        return members[name]
    if name not in gymnax.registered_envs:
        raise unknown("gymnax environment", name, [*gymnax.registered_envs, *members])
    return lambda **kwargs: gymnax.make(name, **kwargs)[0]

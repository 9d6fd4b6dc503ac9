"""From whatever names an environment to its source."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym

from valuerl.envs.atari import atari_source, is_atari
from valuerl.envs.base import Source, time_limit
from valuerl.envs.envpool import envpool_source
from valuerl.envs.registered import check_keywords, find_spec, registered_source
from valuerl.errors import UsageError

EnvLike = str | Callable[..., gym.Env] | gym.Env


def make_env(
    env: str,
    *,
    simulator: str | None = None,
    sticky_actions: float | None = None,
    **env_kwargs: Any,
) -> gym.Env:
    """One environment, with observations as a policy trained on this id expects them."""
    return find_source(env, simulator, env_kwargs, sticky_actions).make()


def find_source(
    env: EnvLike,
    simulator: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    sticky_actions: float | None = None,
) -> Source:
    kwargs = kwargs or {}
    if simulator is None and isinstance(env, str) and env.endswith("-MinAtar"):
        simulator = "gymnasium" if env in gym.registry else "gymnax"
    if simulator == "gymnax":
        from valuerl.envs.gymnax import gymnax_source

        source = gymnax_source(env, kwargs, sticky_actions)
    elif simulator == "envpool":
        if not isinstance(env, str):
            raise UsageError("simulator envpool takes an environment's id.")
        source = envpool_source(env, kwargs)
    else:
        return _gymnasium_source(env, kwargs, sticky_actions)
    source = replace(source, defaults=source.defaults | {"simulator": simulator})
    return _scored_on_gymnasium(source, kwargs)


def _gymnasium_source(env: EnvLike, kwargs: Mapping[str, Any], sticky: float | None) -> Source:
    if isinstance(env, str):
        spec = find_spec(env)
        if is_atari(spec):
            return atari_source(env, spec, kwargs, sticky)
        return registered_source(env, spec, kwargs)
    if isinstance(env, gym.Env):
        defaults = {"num_envs": 1, "eval_every": 0}
        return replace(_like(env, lambda: env, defaults), instance=env)
    if not callable(env):
        raise UsageError(
            "The environment must be an id, a function that makes one, or a gymnasium.Env, "
            f"not {type(env).__name__}."
        )
    check_keywords(env, kwargs)
    make = partial(env, **kwargs)
    made = make()
    if not isinstance(made, gym.Env):
        raise UsageError(f"The function must return one gymnasium.Env, not {type(made).__name__}.")
    with made:
        return _like(made, make, {})


def _like(env: gym.Env, make: Callable[[], gym.Env], defaults: dict[str, Any]) -> Source:
    spec = env.spec
    name = spec.id if spec else type(env.unwrapped).__name__
    limit = time_limit(spec.max_episode_steps if spec else None)
    threshold = spec.reward_threshold if spec else None
    return Source(make, name, None, f"the given {name}", threshold, limit | defaults)


def _scored_on_gymnasium(source: Source, kwargs: Mapping[str, Any]) -> Source:
    """Evaluate on Gymnasium's own environment, if it has one with the same id and spaces."""
    with suppress(UsageError):
        if source.id in gym.registry:
            twin = registered_source(source.id, gym.registry[source.id], kwargs)
            if twin.describe().mismatch(source.describe()) is None:
                protocol = f"{twin.protocol}, trained on {source.defaults['simulator']}"
                return replace(source, make=twin.make, protocol=protocol, solved_at=twin.solved_at)
    return source

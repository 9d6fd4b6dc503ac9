"""From whatever names an environment to its source."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym

from valuerl.envs.atari import atari_source, is_atari
from valuerl.envs.base import Source, time_limit, unshared
from valuerl.envs.envpool import envpool_source
from valuerl.envs.layers import WRAPPED_REWARDS, fingerprint, reward_changers, step_limit
from valuerl.envs.registered import check_keywords, find_spec, registered_source
from valuerl.envs.wrapping import found_wrappers, wrapped
from valuerl.errors import UsageError
from valuerl.settings.environment import Wrapping

EnvLike = str | Callable[..., gym.Env] | gym.Env


def make_env(
    env: str,
    *,
    simulator: str | None = None,
    sticky_actions: float | None = None,
    wrappers: Sequence[Any] = (),
    **env_kwargs: Any,
) -> gym.Env:
    """One environment, with observations as a policy trained on this id expects them."""
    return _source(env, simulator, env_kwargs, sticky_actions, wrappers).make()


def find_source(
    env: EnvLike,
    simulator: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    sticky_actions: float | None = None,
    wrappers: Any = (),
) -> Source:
    return _inspected(_source(env, simulator, kwargs or {}, sticky_actions, wrappers))


def _source(
    env: EnvLike,
    simulator: str | None,
    kwargs: Mapping[str, Any],
    sticky_actions: float | None,
    wrappers: Any,
) -> Source:
    found = found_wrappers(wrappers or ())  # First, since their package may register the id.
    if simulator is None and isinstance(env, str) and env.endswith("-MinAtar"):
        simulator = "gymnasium" if env in gym.registry else "gymnax"
    if found and simulator in ("gymnax", "envpool"):
        raise UsageError(f"wrappers need an environment that steps in Python, not in {simulator}.")
    if found and isinstance(env, gym.Env):
        raise UsageError(
            "An environment instance is used as it is. Wrap it yourself, or for wrappers pass a "
            "function that makes one."
        )
    if simulator == "gymnax":
        from valuerl.envs.gymnax import gymnax_source

        source = gymnax_source(env, kwargs, sticky_actions)
    elif simulator == "envpool":
        if not isinstance(env, str):
            raise UsageError("simulator envpool takes an environment's id.")
        source = envpool_source(env, kwargs)
    else:
        return _in_wrappers(_gymnasium_source(env, kwargs, sticky_actions), found)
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
        return Source(lambda: env, "", defaults=defaults, instance=env)
    if not callable(env):
        raise UsageError(
            "The environment must be an id, a function that makes one, or a gymnasium.Env, "
            f"not {type(env).__name__}."
        )
    return Source(partial(_call, env, **kwargs), "")


def _call(function: Callable[..., Any], /, **kwargs: Any) -> gym.Env:
    check_keywords(function, kwargs)
    made = function(**unshared(kwargs))
    if not isinstance(made, gym.Env):
        raise UsageError(f"The function must return one gymnasium.Env, not {type(made).__name__}.")
    return made


def _in_wrappers(source: Source, wrappers: list[Wrapping]) -> Source:
    """An ordinary source: a native simulator's own pool would pass the wrappers by."""
    if not wrappers:
        return source
    make = partial(wrapped, source.make, wrappers)
    return Source(make, source.name, source.id, source.protocol, source.solved_at, source.defaults)


def _inspected(source: Source) -> Source:
    """With what only a made environment tells."""
    if type(source) is not Source:
        return source
    with source.opened() as env:
        if source.id is None:
            spec = env.unwrapped.spec
            name = spec.id if spec else type(env.unwrapped).__name__
            threshold = spec.reward_threshold if spec else None
            source = replace(source, name=name, protocol=f"the given {name}", solved_at=threshold)
        if changers := ", ".join(reward_changers(env)):
            source = replace(source, protocol=f"{source.protocol}, {WRAPPED_REWARDS} {changers}")
        defaults = source.defaults | time_limit(step_limit(env))
        return replace(source, defaults=defaults, fingerprint=fingerprint(env))


def _scored_on_gymnasium(source: Source, kwargs: Mapping[str, Any]) -> Source:
    """Evaluate on Gymnasium's own environment, if it has one with the same id and spaces."""
    with suppress(UsageError):
        if source.id in gym.registry:
            twin = registered_source(source.id, gym.registry[source.id], kwargs)
            if twin.describe().mismatch(source.describe()) is None:
                protocol = f"{twin.protocol}, trained on {source.defaults['simulator']}"
                return replace(source, make=twin.make, protocol=protocol, solved_at=twin.solved_at)
    return source

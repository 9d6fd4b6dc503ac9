"""Environments in Gymnasium's registry."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from valuerl.envs.base import Source, time_limit, unshared
from valuerl.errors import UsageError, unknown
from valuerl.imports import import_user_module

_GETTING_BOX2D = (
    "Box2D is not installed. Where it has no wheel, build it with a C++ compiler: "
    "pip install swig setuptools && pip install --no-build-isolation box2d-py"
)


def find_spec(reference: str) -> EnvSpec:
    """The entry for `Id` or `my_module:Id`."""
    module, _, name = reference.rpartition(":")
    if module:
        import_user_module(module)
    if name not in gym.registry:
        _register_atari(name)
    if name in gym.registry:
        return gym.registry[name]
    stem = name.rpartition("-v")[0] or name
    versions = [
        s for s in gym.registry.values() if s.id.rpartition("-v")[0] in (stem, f"ALE/{stem}")
    ]
    if versions:
        newest = max(versions, key=lambda spec: spec.version or 0)
        raise UsageError(f"Unknown environment {name!r}. The current version is {newest.id!r}.")
    hint = "" if module else f" If a package or a file registers it, write its_module:{name}."
    raise UsageError(f"{unknown('environment', name, gym.registry)}{hint}")


def _register_atari(wanted: str) -> None:
    try:
        import ale_py
    except ModuleNotFoundError:
        if wanted.startswith("ALE/") or "NoFrameskip-" in wanted:
            raise UsageError(
                f"{wanted} needs ale-py, which valuerl installs only on Python 3.14."
            ) from None
    else:
        gym.register_envs(ale_py)


def check_keywords(function: Callable[..., Any], keywords: Mapping[str, Any], *more: str) -> None:
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in keywords.keys() - {*parameters, *more}:
            raise unknown("key in env_kwargs:", name, [*parameters, *more])


def registered_source(reference: str, spec: EnvSpec, kwargs: Mapping[str, Any]) -> Source:
    with _needing_packages(spec):
        entry = spec.entry_point
        creator = load_env_creator(entry) if isinstance(entry, str) else entry
    if creator:
        check_keywords(creator, kwargs, "max_episode_steps")
    return Source(
        make=partial(_make, spec, **kwargs),
        name=spec.id,
        id=reference,
        protocol=f"Gymnasium's {spec.id}",
        solved_at=spec.reward_threshold,
        defaults=time_limit(kwargs.get("max_episode_steps") or spec.max_episode_steps),
    )


@contextmanager
def _needing_packages(spec: EnvSpec) -> Iterator[None]:
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        # Gymnasium's own advice fails: pip's isolated build can't import swig.
        advice = _GETTING_BOX2D if "Box2D" in str(error) else error
        raise UsageError(f"{spec.id} can't be made: {advice}") from None
    except ImportError as error:
        if not _is_gymnasiums(spec):
            raise
        raise UsageError(f"{spec.id} can't be made: {error}") from None


def _is_gymnasiums(spec: EnvSpec) -> bool:
    """A user's own environment keeps its traceback."""
    entry = spec.entry_point
    module = entry if isinstance(entry, str) else getattr(entry, "__module__", "")
    return module.startswith(("gymnasium.", "ale_py."))


def _make(spec: EnvSpec, /, **kwargs: Any) -> gym.Env:
    # `spaces_of` and `Spaces.fault` make the checker's checks, and name the cause.
    with _needing_packages(spec):
        try:
            return gym.make(spec, **{"disable_env_checker": True} | unshared(kwargs))
        except (AssertionError, TypeError, ValueError, LookupError) as error:
            if kwargs and _is_gymnasiums(spec):
                raise UsageError(f"{spec.id} refuses env_kwargs {kwargs}: {error}") from None
            raise

"""The `wrappers` setting: finding each wrapper, and putting them around an environment."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym

from valuerl.envs.base import unshared
from valuerl.errors import UsageError
from valuerl.imports import find_code, find_stored_code, home_of, import_user_module
from valuerl.settings.environment import Wrapping, wrappings
from valuerl.settings.schema import Settings, validate


def found_wrappers(given: Any) -> list[Wrapping]:
    """The wrappers as classes and functions, with keywords that they take."""
    validate(Settings, {"wrappers": given})
    found = [
        Wrapping(find_code(wrapper, "wrapper"), kwargs) for wrapper, kwargs in wrappings(given)
    ]
    for wrapping in found:
        try:
            inspect.signature(find_code(wrapping.wrapper, "wrapper")).bind(None, **wrapping.kwargs)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The wrapper {wrapping.reference} can't be called with an environment and the "
                f"keywords {wrapping.kwargs}: {error}."
            ) from None
    return found


def check_stored_wrappers(stored: Sequence[Any], run: Path, env: object) -> None:
    if stored and isinstance(env, str) and ":" in env:
        import_user_module(env.rpartition(":")[0])  # It is trusted, and may bring the wrappers.
    for wrapping in wrappings(stored):
        find_stored_code(wrapping.reference, run, "wrappers", gym.Wrapper)


def wrapped(make: Callable[..., gym.Env], wrappers: Sequence[Wrapping], **kwargs: Any) -> gym.Env:
    env = make(**kwargs)
    with ExitStack() as on_error:
        on_error.callback(env.close)
        for wrapping in wrappers:
            env = _wrap(env, wrapping)
        on_error.pop_all()
    return env


def _wrap(env: gym.Env, wrapping: Wrapping) -> gym.Env:
    wrapper = find_code(wrapping.wrapper, "wrapper")
    try:
        outer = wrapper(env, **unshared(wrapping.kwargs))
    except (AssertionError, TypeError, ValueError, LookupError) as error:
        if not home_of(wrapper).startswith("gymnasium."):
            raise  # A user's own wrapper keeps its traceback.
        raise UsageError(f"The wrapper {wrapping.reference} refuses this: {error!r}") from None
    if not isinstance(outer, gym.Env):
        raise UsageError(
            f"The wrapper {wrapping.reference} must return a gymnasium.Env, not "
            f"{type(outer).__name__}."
        )
    return outer

"""The `wrappers` setting: finding each wrapper, and putting them around an environment."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym

from valuerl.envs.base import unshared
from valuerl.errors import UsageError, unknown
from valuerl.imports import check_stored_reference, import_user_module, is_users_module
from valuerl.settings.environment import Wrapping, wrappings
from valuerl.settings.schema import Settings, validate


def found_wrappers(given: Any) -> list[Wrapping]:
    """The wrappers as classes and functions, with keywords that they take."""
    validate(Settings, {"wrappers": given})
    found = [Wrapping(_find(wrapper), kwargs) for wrapper, kwargs in wrappings(given)]
    for wrapping in found:
        try:
            inspect.signature(_find(wrapping.wrapper)).bind(None, **wrapping.kwargs)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"The wrapper {wrapping.reference} can't be called with an environment and the "
                f"keywords {wrapping.kwargs}: {error}."
            ) from None
    return found


def check_stored_wrappers(stored: Sequence[Any], run: Path, env: object) -> None:
    """A file may name a wrapper class or the user's own function, but not any function at all."""
    if stored and isinstance(env, str) and ":" in env:
        import_user_module(env.rpartition(":")[0])  # It is trusted, and may bring the wrappers.
    for wrapping in wrappings(stored):
        reference = wrapping.reference
        if "<" in reference:
            raise UsageError(
                f"This run's wrapper {reference} has no name to import it by. Pass wrappers= again."
            )
        check_stored_reference(reference, run, "wrappers")
        wrapper = _find(reference)
        is_class = isinstance(wrapper, type) and issubclass(wrapper, gym.Wrapper)
        if not is_class and not is_users_module(_home(wrapper), run):
            raise UsageError(
                f"This run names the wrapper {reference}, which is neither a gymnasium.Wrapper nor "
                f"a function of your own. If you trust it, name it again: --wrappers {reference}"
            )


def wrapped(make: Callable[..., gym.Env], wrappers: Sequence[Wrapping], **kwargs: Any) -> gym.Env:
    env = make(**kwargs)
    with ExitStack() as on_error:
        on_error.callback(env.close)
        for wrapping in wrappers:
            env = _wrap(env, wrapping)
        on_error.pop_all()
    return env


def _wrap(env: gym.Env, wrapping: Wrapping) -> gym.Env:
    wrapper = _find(wrapping.wrapper)
    try:
        outer = wrapper(env, **unshared(wrapping.kwargs))
    except (AssertionError, TypeError, ValueError, LookupError) as error:
        if not _home(wrapper).startswith("gymnasium."):
            raise  # A user's own wrapper keeps its traceback.
        raise UsageError(f"The wrapper {wrapping.reference} refuses this: {error!r}") from None
    if not isinstance(outer, gym.Env):
        raise UsageError(
            f"The wrapper {wrapping.reference} must return a gymnasium.Env, not "
            f"{type(outer).__name__}."
        )
    return outer


def _home(wrapper: object) -> str:
    return getattr(wrapper, "__module__", None) or "builtins"


def _find(wrapper: str | Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(wrapper, str):
        return wrapper
    module, _, path = wrapper.partition(":")
    found: Any = import_user_module(module)
    for name in path.split("."):
        if not hasattr(found, name):
            names = [key for key, x in vars(found).items() if callable(x) and key[0] != "_"]
            raise unknown(f"wrapper in {module}:", name, names)
        found = getattr(found, name)
    if not callable(found):
        raise UsageError(f"The wrapper {wrapper} must be a class or a function.")
    return found

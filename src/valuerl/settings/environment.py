"""The types of the settings that build an environment."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, PlainSerializer

from valuerl.imports import reference_of

# JSON has neither tuples nor infinity, so a run stores them as {"$tuple": [3, 3]} and the like.
_TAGS: dict[str, Callable[[Any], Any]] = {"$tuple": tuple, "$float": float}


def plain(value: Any) -> Any:
    """A value that a run can store and give back unchanged, from itself or from its stored form."""
    if hasattr(value, "item") and getattr(value, "shape", None) == ():  # One of NumPy's numbers.
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        parts = {key: plain(part) for key, part in value.items()}
        if len(parts) == 1 and (tag := next(iter(parts))) in _TAGS:
            return _TAGS[tag](parts[tag])
        return parts
    kind = "dict with keys that are not text" if isinstance(value, dict) else type(value).__name__
    raise ValueError(
        f"a run stores its settings as JSON, which has no {kind}. Pass such data inside a "
        "function that makes the environment, such as lambda: MyEnv(data)"
    )


def as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_json(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return {"$tuple": as_json(list(value))}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    return list(map(as_json, value)) if isinstance(value, list) else value


class Wrapping(NamedTuple):
    """One entry of `wrappers`."""

    wrapper: str | Callable[..., Any]
    kwargs: dict[str, Any]

    @property
    def reference(self) -> str:
        return reference_of(self.wrapper)


def wrappings(given: Any) -> list[Wrapping]:
    """From a list of wrappers, or from one."""
    return [_wrapping(entry) for entry in (given if isinstance(given, list | tuple) else [given])]


def _wrapping(entry: Any) -> Wrapping:
    if isinstance(entry, partial) and not entry.args:
        with suppress(ValueError):  # With keywords that can't be stored, it is just a function.
            return _wrapping({entry.func: entry.keywords})
    wrapper, kwargs = entry, dict[str, Any]()
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((wrapper, kwargs),) = entry.items()
    is_named = isinstance(wrapper, str) and ":" in wrapper.strip(":")
    if not (is_named or callable(wrapper)) or not isinstance(kwargs, Mapping):
        raise ValueError(
            "each should be a module:Name such as gymnasium.wrappers:FlattenObservation, a class, "
            "a function, or a mapping from one of those to its keywords"
        )
    return Wrapping(wrapper, plain(kwargs))


def _by_reference(given: Any) -> list[Any]:
    return [{w.reference: w.kwargs} if w.kwargs else w.reference for w in wrappings(given)]


_AS_JSON = PlainSerializer(as_json, when_used="json")
EnvKwargs = Annotated[dict[str, Any], BeforeValidator(plain), _AS_JSON]
Wrappers = Annotated[list[Any], BeforeValidator(_by_reference), _AS_JSON]

"""Finding an algorithm's class, and what its lineage says of its settings."""

import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import Any, get_args

from valuerl.agents.algorithm import Algorithm
from valuerl.errors import UsageError, unknown
from valuerl.imports import find_code, reference_of
from valuerl.settings.recipes import ALGORITHMS, Kind, Recipe, override
from valuerl.settings.schema import Resolved

Algo = str | type[Algorithm] | Algorithm
# These are read before an algorithm's defaults are, which go by the kind of task.
NO_DEFAULTS = {"algo", "preset", "simulator", "env_kwargs", "wrappers", "sticky_actions", "network"}
NO_DEFAULTS |= {"memory"}


def built_in(name: str) -> type[Algorithm]:
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ("auto", *ALGORITHMS))
    module, _, member = ALGORITHMS[name].partition(":")
    return getattr(import_module(f"valuerl.agents.{module}"), member)


def find_algorithm(algo: Algo) -> type[Algorithm]:
    if isinstance(algo, str) and ":" not in algo:
        return built_in(algo)
    found = type(algo) if isinstance(algo, Algorithm) else find_code(algo, "algorithm")
    if not isinstance(found, type) or not issubclass(found, Algorithm):
        raise UsageError(
            f"algo must be a name, or a subclass of valuerl.Algorithm or Rule, not {algo!r}."
        )
    missing = [
        *sorted(found.__abstractmethods__),
        *([] if hasattr(found, "learns") else ["learns"]),
    ]
    if missing:
        raise UsageError(f"{found.__name__} must define {', '.join(f'`{x}`' for x in missing)}.")
    if found.source not in (sources := ("replay", "rollout")):
        raise unknown(f"source of {found.__name__}:", found.source, sources)
    if "defaults" in found.model_fields:
        raise UsageError(f"In {found.__name__}, write `defaults` without a type, or as a ClassVar.")
    taken = {*Resolved.model_fields, *(name for cls in lineage(found) for name in vars(cls))}
    if clashing := taken & found.model_fields.keys():
        raise UsageError(
            f"{found.__name__}'s field {min(clashing)!r} is already a setting or a method. Rename "
            "it. To change a setting's default, put it in `defaults`."
        )
    return found


def name_of(algorithm: type[Algorithm]) -> str:
    place = f"{algorithm.__module__}:{algorithm.__name__}"
    names = (name for name, home in ALGORITHMS.items() if place == f"valuerl.agents.{home}")
    return next(names, place)


def family_of(algorithm: type[Algorithm]) -> str:
    """A built-in algorithm with the same class of model, so that its policy loads on its own."""
    kin = (name for name in ALGORITHMS if built_in(name).learns is algorithm.learns)
    return next(kin, reference_of(algorithm))


def takers_of(setting: str) -> list[str]:
    return [name for name in ALGORITHMS if setting in built_in(name).model_fields]


def built_in_fields() -> dict[str, Any]:
    """Of two fields with one name, the later algorithm's."""
    return {key: x for name in ALGORITHMS for key, x in built_in(name).model_fields.items()}


def lineage(algorithm: type[Algorithm]) -> Iterator[type[Algorithm]]:
    """From `Algorithm` down."""
    return (cls for cls in reversed(algorithm.__mro__) if issubclass(cls, Algorithm))


def neutral_values(algorithm: type[Algorithm]) -> Recipe:
    """The first default of each field that a subclass has declared again with another."""
    fields = [item for cls in lineage(algorithm) for item in cls.model_fields.items()]
    first, last = dict(reversed(fields)), algorithm.model_fields
    changed = (name for name in first if first[name].default is not last[name].default)
    return {name: first[name].default for name in changed if _has_default(first[name])}


def defaults_of(algorithm: type[Algorithm], kind: Kind) -> Recipe:
    """A field that a subclass declares again counts as one of its `defaults`."""
    chosen: Recipe = {}
    inherited: set[str] = set()
    for cls in lineage(algorithm):
        own = vars(cls).get("defaults", {})
        again = {name: cls.model_fields[name] for name in inherited & _declared_by(cls)}
        chosen |= {name: field.default for name, field in again.items() if _has_default(field)}
        general = {name: x for name, x in own.items() if name not in get_args(Kind)}
        chosen = override(override(chosen, general), own.get(kind, {}))
        inherited |= cls.model_fields.keys()
    for name in chosen.keys() & NO_DEFAULTS:
        raise UsageError(f"{algorithm.__name__}.defaults can't hold {name}. Give it with the run.")
    if not isinstance(chosen.get("optimizer", ""), str):
        raise UsageError(f"In {algorithm.__name__}.defaults, give the optimizer by its name.")
    return chosen


def users_fields(algorithm: type[Algorithm]) -> set[str]:
    hers = (cls for cls in lineage(algorithm) if not cls.__module__.startswith("valuerl."))
    return {name for cls in hers for name in _declared_by(cls)}


def _declared_by(cls: type[Algorithm]) -> set[str]:
    return inspect.get_annotations(cls).keys() & cls.model_fields.keys()


def _has_default(field: Any) -> bool:
    return not field.is_required() and field.default_factory is None

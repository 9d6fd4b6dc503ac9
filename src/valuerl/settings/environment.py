"""The types of the settings that build an environment."""

from typing import Annotated, Any

from pydantic import BeforeValidator, JsonValue


def _with_lists(value: Any) -> Any:
    """Tuples become lists, as they do in the run's JSON."""
    if isinstance(value, dict):
        return {key: _with_lists(part) for key, part in value.items()}
    return list(map(_with_lists, value)) if isinstance(value, tuple | list) else value


EnvKwargs = Annotated[dict[str, JsonValue], BeforeValidator(_with_lists)]

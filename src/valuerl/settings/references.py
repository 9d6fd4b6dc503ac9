"""The types of the settings that name a log, a stored policy or some columns."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator


def _path(given: Any) -> Any:
    """Absolute, so that a run resumes from any folder."""
    is_path = isinstance(given, str | os.PathLike) and os.fspath(given)
    return str(Path(given).expanduser().absolute()) if is_path else given


def _data(given: Any) -> Any:
    """Angle brackets mark what can't be found again by its name."""
    if isinstance(given, str) and given.startswith(("minari:", "<")):
        return given
    if isinstance(given, str | os.PathLike) and os.fspath(given):
        return _path(given)
    kinds = {
        x.__name__ for x in type(given).__mro__ if x.__module__.startswith(("pandas", "minari"))
    }
    if found := kinds & {"DataFrame", "MinariDataset"}:
        return f"<{min(found)}>"
    raise ValueError("should be a CSV or Parquet file, a pandas DataFrame or a Minari dataset")


def _names(given: Any) -> Any:
    if not isinstance(given, str | list | tuple):
        return given
    return list(dict.fromkeys([given] if isinstance(given, str) else map(str, given)))


def _flat(given: Any) -> Any:
    """In TOML, `action.price = "cost"` is a table inside a table."""
    if not isinstance(given, Mapping):
        return given
    inner = {
        f"{key}.{k}": x for key, v in given.items() if isinstance(v, Mapping) for k, x in v.items()
    }
    return {key: x for key, x in given.items() if not isinstance(x, Mapping)} | inner


Data = Annotated[str, BeforeValidator(_data)]
Place = Annotated[str, BeforeValidator(_path)]
Names = Annotated[list[str], BeforeValidator(_names)]
Columns = Annotated[dict[str, str], BeforeValidator(_flat)]

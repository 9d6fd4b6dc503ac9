"""The winners of a study's searches, as a study's file and as commands."""

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from valuerl.reports.manifest import Search
from valuerl.reports.text import as_text

BEST = "best.toml"


def as_toml(searches: Sequence[Search]) -> str:
    """A variant for each winner, or several if its environments take different settings."""
    tables = []
    for search in searches:
        envs: dict[str, list[str]] = {}
        for env, settings in search.settings.items():
            envs.setdefault("".join(f"{x}\n" for x in _pairs(settings)), []).append(env)
        for lines, own in envs.items():
            name = search.tuned if len(envs) == 1 else f"{search.tuned} on {own[0]}"
            tables.append(f"[variants.{_key(name)}]\nenvs = {_value(own)}\n{lines}")
    return "\n".join(tables)


def as_commands(searches: Sequence[Search]) -> list[str]:
    return [
        shlex.join(["valuerl", "train", env, *(_option(*setting) for setting in settings.items())])
        for search in searches
        for env, settings in search.settings.items()
    ]


def _option(name: str, value: Any) -> str:
    return f"--{name.replace('_', '-')}={as_text(value)}"


def _pairs(table: dict[str, Any]) -> list[str]:
    """TOML has no null."""
    return [f"{_key(name)} = {_value(x)}" for name, x in table.items() if x is not None]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _value(name)


def _value(value: Any) -> str:
    match value:
        case dict():
            return f"{{{', '.join(_pairs(value))}}}"
        case list():
            return f"[{', '.join(map(_value, value))}]"
    return json.dumps(value, ensure_ascii=False)

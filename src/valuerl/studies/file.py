"""Reading a study's TOML file, and expanding it into runs."""

import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from valuerl.agents.catalog import built_in_fields
from valuerl.errors import UsageError, unknown
from valuerl.settings.schema import Real, Seed, Settings, Share, Size, Whole, validate
from valuerl.storage.folder import PathLike
from valuerl.studies.catalog import study_text

MAX_RUNS = 10_000


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _seed_list(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    return list(range(validate(_SeedCount, {"seeds": value}).seeds))


class _SeedCount(BaseModel):
    seeds: Annotated[Size, Field(le=MAX_RUNS)]


Envs = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class Robustness(BaseModel):
    state_noise: Annotated[list[Annotated[Real, Field(ge=0)]], BeforeValidator(_listed)] = []
    action_disturb: Annotated[list[Share], BeforeValidator(_listed)] = []
    noise_indices: list[Whole] | None = None
    episodes: Annotated[Size, Field(le=100_000)] = 50


class _Table(BaseModel):
    """The keys of a variant that are not settings."""

    envs: Envs | None = None
    grid: Grid = {}


class _Top(_Table):
    description: str = ""
    seeds: Annotated[list[Seed], BeforeValidator(_seed_list), Field(min_length=1)] = [*range(5)]
    variants: dict[str, dict[str, Any]] = {}
    robustness: dict[str, Any] = {}


@dataclass(frozen=True)
class Cell:
    """One variant on one environment."""

    env: str
    variant: str
    shared: dict[str, Any]  # The settings from the top of the file.
    own: dict[str, Any]


@dataclass(frozen=True)
class Study:
    name: str
    description: str
    cells: list[Cell]
    seeds: list[int]
    robustness: Robustness
    folder: Path | None  # Of the file. Its modules may lie there.


def read_study(source: PathLike | Mapping[str, Any], seeds: Any = None) -> Study:
    if isinstance(source, Mapping):
        name, folder, content = "study", None, dict(source)
    else:
        path = Path(source).expanduser()
        name, folder = path.stem, path.absolute().parent if path.is_file() else None
        try:
            content = tomllib.loads(study_text(source))
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"{source} is not valid TOML: {error}.") from None
    top, shared = _split(_Top, content | ({} if seeds is None else {"seeds": seeds}))
    tables = {name: _split(_Table, table) for name, table in top.variants.items()}
    tables = tables or {str(shared.get("algo", "auto")) if not top.grid else "": (_Table(), {})}
    _check_names(shared, tables)

    def size(table: _Table, own: dict[str, Any]) -> int:
        return len(table.envs or top.envs or []) * math.prod(
            map(len, _grid(top, table, own).values())
        )

    runs = len(top.seeds) * sum(size(*table) for table in tables.values())
    if runs > MAX_RUNS:
        raise UsageError(f"This study has {runs:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
    cells = [cell for name, table in tables.items() for cell in _cells(top, shared, name, *table)]
    _check_distinct("seed", top.seeds)
    _check_distinct("run", [f"{cell.variant} on {cell.env}" for cell in cells])
    return Study(
        name, top.description, cells, top.seeds, validate(Robustness, top.robustness), folder
    )


def _split(model: type[Any], table: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A table's structure, and its settings."""
    table = _underscored(table)
    structure = {key: value for key, value in table.items() if key in model.model_fields}
    parsed = validate(model, structure)
    parsed.grid = _underscored(parsed.grid)
    if "seed" in table or "seed" in parsed.grid:
        raise UsageError("A study takes seeds, as a count or a list, at the top of its file.")
    return parsed, {key: table[key] for key in table if key not in structure}


def _underscored(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.replace("-", "_"): value for key, value in table.items()}


def _check_names(shared: dict[str, Any], tables: dict[str, tuple[_Table, dict[str, Any]]]) -> None:
    """Catch a misspelt table or key before its absence gives a stranger error."""
    for settings in (shared, *(own for _, own in tables.values())):
        if misplaced := settings.keys() & _Top.model_fields.keys():
            raise UsageError(f"{min(misplaced)} belongs at the top of the file, above any [table].")
    known = Settings.model_fields | built_in_fields()
    everywhere = [shared, *(own | table.grid for table, own in tables.values())]
    if all(":" not in str(settings.get("algo")) for settings in everywhere):
        for key in (key for settings in everywhere for key in settings):
            if key not in known:
                raise unknown("key", key, [*_Top.model_fields, *known])


def _check_distinct(kind: str, values: list[Any]) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise UsageError(f"The study names the {kind} {value} twice.")
        seen.add(value)


def _grid(top: _Top, table: _Table, own: dict[str, Any]) -> dict[str, list[Any]]:
    return {key: values for key, values in top.grid.items() if key not in own} | table.grid


def _cells(
    top: _Top, shared: dict[str, Any], name: str, table: _Table, own: dict[str, Any]
) -> Iterator[Cell]:
    if not (envs := table.envs or top.envs):
        raise UsageError('The study needs environments, such as envs = ["CartPole-v1"].')
    grid = _grid(top, table, own)
    for values in product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        label = " ".join([name, *(f"{key}={value}" for key, value in point.items())]).strip()
        for env in envs:
            yield Cell(env, label, shared, own | point)

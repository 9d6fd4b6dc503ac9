"""Reading a study's TOML file, and expanding it into runs."""

import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from valuerl.agents.catalog import built_in_fields
from valuerl.errors import UsageError, unknown
from valuerl.runs.head_start import name_of_log
from valuerl.settings.schema import Seed, Settings, Size, validate
from valuerl.storage.folder import PathLike
from valuerl.studies.catalog import study_text
from valuerl.studies.tables import (
    SEARCH_OPTIONS,
    Decide,
    Robustness,
    SearchTable,
    as_list,
    read_search,
)

MAX_RUNS = 10_000
FIRST_TRIAL_SEED = 1_000_000_000


def _seed_list(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value
    return list(range(validate(_SeedCount, {"seeds": value}).seeds))


class _SeedCount(BaseModel):
    seeds: Annotated[Size, Field(le=MAX_RUNS)]


Envs = Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class _Table(BaseModel):
    """The keys of a variant that are not settings."""

    envs: Envs | None = None
    grid: Grid = {}


class _Top(_Table):
    description: str = ""
    seeds: Annotated[list[Seed], BeforeValidator(_seed_list), Field(min_length=1)] = [*range(5)]
    variants: dict[str, dict[str, Any]] = {}
    robustness: dict[str, Any] = {}
    decide: dict[str, Any] | None = None
    search: dict[str, Any] | None = None


@dataclass(frozen=True)
class Cell:
    """One variant on one environment."""

    env: str
    variant: str
    shared: dict[str, Any]  # The settings from the top of the file.
    own: dict[str, Any]
    tried: dict[str, Any] = field(default_factory=dict)  # By a search, in place of both.
    has_env: bool = True  # Or else `env` is only the name of its log.


@dataclass(frozen=True)
class Study:
    name: str
    description: str
    cells: list[Cell]
    seeds: list[int]
    robustness: Robustness
    decide: Decide | None
    search: SearchTable | None
    folder: Path | None  # Of the file. Its modules may lie there.

    def first_seeds(self, count: int) -> list[int]:
        """Its own, and then those that follow the highest."""
        after = max(self.seeds) + 1
        return [*self.seeds, *range(after, after + count - len(self.seeds))]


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
    searched = None if top.search is None else _underscored(top.search)
    _check_names(shared, tables, searched or {}, top.decide or {})
    decide = None if top.decide is None else validate(Decide, _underscored(top.decide))
    search = None if searched is None else read_search(searched)

    def size(table: _Table, own: dict[str, Any]) -> int:
        return len(table.envs or top.envs or [""]) * math.prod(
            map(len, _grid(top, table, own).values())
        )

    if decide and "seeds" not in top.model_fields_set:
        top.seeds = top.seeds[: decide.max_seeds]
    most_seeds = decide.max_seeds if decide else len(top.seeds)
    each = 2 * most_seeds + search.trials if search else most_seeds
    if (runs := each * sum(size(*table) for table in tables.values())) > MAX_RUNS:
        has = "may need" if decide or search else "has"
        raise UsageError(
            f"This study {has} {runs:,} runs, and the limit is {MAX_RUNS:,}. Split it."
        )
    cells = [cell for name, table in tables.items() for cell in _cells(top, shared, name, *table)]
    cells = [_beside(folder, cell) for cell in cells]
    _check_distinct("seed", top.seeds)
    _check_distinct("run", [f"{cell.variant} on {cell.env}" for cell in cells])
    if len(top.seeds) > most_seeds:
        raise UsageError(f"The study starts with more seeds than max_seeds, which is {most_seeds}.")
    if search:
        _check_search(search, top, [table for table, _ in tables.values()], most_seeds)
    robustness = validate(Robustness, top.robustness)
    return Study(name, top.description, cells, top.seeds, robustness, decide, search, folder)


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


def _check_names(
    shared: dict[str, Any],
    tables: dict[str, tuple[_Table, dict[str, Any]]],
    searched: dict[str, Any],
    asked: dict[str, Any],
) -> None:
    """Catch a misspelt table or key before its absence gives a stranger error."""
    for settings in (shared, searched, asked, *(own for _, own in tables.values())):
        if misplaced := settings.keys() & _Top.model_fields.keys():
            raise UsageError(f"{min(misplaced)} belongs at the top of the file, above any [table].")
    known = Settings.model_fields | built_in_fields() | {"policy": None}
    if "policy" in shared or "policy" in searched:
        raise UsageError("policy belongs in a variant's own table, such as [variants.rule].")
    everywhere = [shared, *(own | table.grid for table, own in tables.values())]
    homes = dict.fromkeys(SEARCH_OPTIONS, "search") | dict.fromkeys(Decide.model_fields, "decide")
    if all(":" not in str(settings.get("algo")) for settings in (*everywhere, searched)):
        for key in (key for settings in everywhere for key in settings):
            if key in homes:
                raise UsageError(f"{key} belongs in the table [{homes[key]}].")
            if key not in known:
                raise unknown("key", key, [*_Top.model_fields, *known])
        for key in searched:
            if key not in (*SEARCH_OPTIONS, *known):
                raise unknown("key in [search]:", key, [*SEARCH_OPTIONS, *known])


def _check_search(search: SearchTable, top: _Top, tables: list[_Table], most_seeds: int) -> None:
    for table in (top, *tables):
        if both := table.grid.keys() & search.ranges.keys():
            raise UsageError(f"{min(both)} is both in a grid and in [search]. Keep one of them.")
    if max(top.seeds) + most_seeds > FIRST_TRIAL_SEED:
        raise UsageError(f"Trials take the seeds from {FIRST_TRIAL_SEED:,} on. Use lower ones.")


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
    envs, grid = table.envs or top.envs, _grid(top, table, own)
    if not envs and ("data" not in shared | own | grid or "policy" in own | grid):
        raise UsageError('The study needs environments, such as envs = ["CartPole-v1"].')
    for values in product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        label = " ".join([name, *(f"{key}={value}" for key, value in point.items())]).strip()
        for env in envs or ():
            yield Cell(env, label, shared, own | point)
        if not envs:
            data = validate(Settings, {"data": (shared | own | point)["data"]}).data
            yield Cell(name_of_log(str(data)), label, shared, own | point, has_env=False)


def _beside(folder: Path | None, cell: Cell) -> Cell:
    """A log or a stored run may lie beside the study's file, as its modules may."""

    def found(settings: dict[str, Any]) -> dict[str, Any]:
        names = [x for x in ("data", "init") if folder and isinstance(settings.get(x), str)]
        paths = {name: Path(str(folder), settings[name]) for name in names}
        return settings | {name: str(path) for name, path in paths.items() if path.exists()}

    return replace(cell, shared=found(cell.shared), own=found(cell.own))

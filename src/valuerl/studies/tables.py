"""The optional tables of a study's file: `[robustness]`, `[decide]` and `[search]`."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from valuerl.errors import UsageError, unknown
from valuerl.settings.schema import Real, Share, Size, Whole, validate

MOST_CHOICES = 50
MOST_TRIALS = 1_000
_FIXED = "A fixed setting belongs above any [table]."
_NOT_SEARCHED = {
    "steps": "trials are compared at one budget",
    "steps_cap": "trials are compared at one budget",
    "seed": "the search would pick its luck",
    "env_kwargs": "it would change the task. Give each its own variant",
}


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _pair_list(value: Any) -> Any:
    is_one_pair = isinstance(value, list | tuple) and any(isinstance(x, str) for x in value)
    return [value] if is_one_pair else value


Distance = Annotated[Real, Field(ge=0, allow_inf_nan=False)]


class Robustness(BaseModel):
    state_noise: Annotated[list[Annotated[Real, Field(ge=0)]], BeforeValidator(as_list)] = []
    action_disturb: Annotated[list[Share], BeforeValidator(as_list)] = []
    noise_indices: list[Whole] | None = None
    episodes: Annotated[Size, Field(le=100_000)] = 50


class Decide(BaseModel):
    measure: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)] = ["final_return"]
    margin: Distance | dict[str, Distance | dict[str, Distance]] = 0.0
    max_seeds: Annotated[Whole, Field(ge=2, le=1_000)] = 50
    pairs: Annotated[list[tuple[str, str]], BeforeValidator(_pair_list)] = []


class Span(NamedTuple):
    low: float
    high: float
    log: bool


Range = Span | list[Any]


class _SearchOptions(BaseModel):
    trials: Annotated[Size, Field(le=MOST_TRIALS)] = 40
    parallel: Annotated[Size, Field(le=MOST_TRIALS)] = 4
    measure: str = "final_return"
    prune: bool = True


class SearchTable(_SearchOptions):
    ranges: dict[str, Any]  # Each a Range.


SEARCH_OPTIONS = [*_SearchOptions.model_fields]
_BOUNDS = TypeAdapter(tuple[Real, Real], config=ConfigDict(allow_inf_nan=False))


def read_search(table: Mapping[str, Any]) -> SearchTable:
    options = validate(_SearchOptions, {k: x for k, x in table.items() if k in SEARCH_OPTIONS})
    ranges = {name: _range(name, x) for name, x in table.items() if name not in SEARCH_OPTIONS}
    if not ranges:
        raise UsageError("[search] needs a setting, such as learning_rate = {log = [1e-4, 1e-2]}.")
    return SearchTable(**dict(options), ranges=ranges)


def _range(name: str, given: Any) -> Range:
    if name in _NOT_SEARCHED:
        raise UsageError(f"{name} can't be searched: {_NOT_SEARCHED[name]}.")
    if isinstance(given, list | tuple):
        if not 2 <= len(given) <= MOST_CHOICES:
            raise UsageError(f"In [search], {name} needs from 2 to {MOST_CHOICES} choices.")
        if any(choice in given[:place] for place, choice in enumerate(given)):
            raise UsageError(f"In [search], {name} has one choice twice. {_FIXED}")
        return list(given)
    if not isinstance(given, Mapping) or len(given) != 1:
        raise UsageError(
            f"In [search], {name} takes a list of choices, {{between = [low, high]}} or "
            f"{{log = [low, high]}}, and not {given!r}. {_FIXED}"
        )
    ((scale, bounds),) = given.items()
    if scale not in ("between", "log"):
        raise unknown(f"kind of range for {name}:", scale, ("between", "log"))
    try:
        span = Span(*_BOUNDS.validate_python(bounds), scale == "log")
    except ValidationError:
        raise UsageError(f"In [search], {name} needs two numbers, and not {bounds!r}.") from None
    if span.low >= span.high:
        raise UsageError(f"In [search], {name} needs its lower bound first, and a higher one next.")
    if span.log and span.low <= 0:
        raise UsageError(f"In [search], the log range of {name} must lie above 0.")
    return span

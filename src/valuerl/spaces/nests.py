"""Dict and Tuple actions. Pools hold one as a row of numbers: its choices, then its amounts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Float, Shaped

from valuerl.arrays import Array
from valuerl.spaces.numbers import Misfit, as_numbers
from valuerl.spaces.portable import from_text

Path = tuple[str | int, ...]


class Field(NamedTuple):
    """One array of an action."""

    path: Path
    space: Any

    @property
    def name(self) -> str:
        return "".join(f"[{key!r}]" for key in self.path)

    @property
    def is_box(self) -> bool:
        return isinstance(self.space, spaces.Box)


def fields_of(space: spaces.Space, path: Path = ()) -> Iterator[Field]:
    """In the space's own order."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield Field(path, space)
        return
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from fields_of(part, (*path, key))


@dataclass(frozen=True, repr=False)
class Nest:
    text: str

    def __repr__(self) -> str:
        return repr(from_text(self.text))

    @cached_property
    def fields(self) -> list[Field]:
        return list(fields_of(from_text(self.text)))

    @cached_property
    def _columns(self) -> list[slice]:
        columns, start = {}, 0
        for field in sorted(self.fields, key=lambda field: field.is_box):
            columns[field.path] = slice(start, start := start + math.prod(field.space.shape))
        return [columns[field.path] for field in self.fields]

    def arrays(self, rows: Shaped[Array, "batch columns"]) -> list[Shaped[Array, "batch ..."]]:
        return [
            rows[:, columns].astype(field.space.dtype).reshape(-1, *field.space.shape)
            for field, columns in zip(self.fields, self._columns, strict=True)
        ]

    def built(self, arrays: Sequence[Any]) -> Any:
        """The dicts and tuples, around something for each field."""
        return _built(from_text(self.text), iter(arrays))

    def unbatch(self, rows: Shaped[np.ndarray, "batch columns"]) -> list[Any]:
        each = [
            x.tolist()
            if isinstance(field.space, spaces.Discrete)
            else [x[i, ...] for i in range(len(x))]
            for field, x in zip(self.fields, self.arrays(rows), strict=True)
        ]
        return [self.built(arrays) for arrays in zip(*each, strict=True)]

    def rows(self, action: Any, count: int) -> Float[np.ndarray, "batch columns"]:
        """From one action, or from a batch with an array for each field."""
        rows = np.empty((count, max(columns.stop for columns in self._columns)))
        for field, columns in zip(self.fields, self._columns, strict=True):
            name = f"action{field.name}"
            rows[:, columns] = as_rows(_picked(action, field, name), field.space.shape, count, name)
        return rows

    def is_nested_mask(self, mask: Any) -> bool:
        """As Gymnasium's `sample` takes it, and not as one flat list of flags."""
        if isinstance(mask, tuple | list):
            return not all(isinstance(x, int | float | np.generic) for x in mask)
        return isinstance(mask, Mapping)

    def masks(self, mask: Any) -> Iterator[tuple[Field, Any]]:
        """Of each discrete field. None leaves all its choices legal."""
        for field in self.fields:
            if not field.is_box:
                yield field, _picked(mask, field, f"action_mask{field.name}")


def as_rows(
    value: Any, shape: tuple[int, ...], count: int, name: str
) -> Shaped[np.ndarray, "batch columns"]:
    array = as_numbers(value, name)
    if array.size != count * math.prod(shape):
        raise Misfit(f"{name} has shape {array.shape}, and one needs {shape}")
    return array.reshape(count, -1)


def _built(space: spaces.Space, arrays: Iterator[Any]) -> Any:
    match space:
        case spaces.Dict():
            return {key: _built(part, arrays) for key, part in space.items()}
        case spaces.Tuple():
            return tuple(_built(part, arrays) for part in space)
    return next(arrays)


def _picked(whole: Any, field: Field, name: str) -> Any:
    try:
        for key in field.path:
            whole = None if whole is None else whole[key]
    except (LookupError, TypeError):
        raise Misfit(f"{name} is missing") from None
    return whole

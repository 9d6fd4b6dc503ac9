"""Whatever an environment gives as numbers."""

import reprlib
from numbers import Real
from typing import Any

import numpy as np

from valuerl.errors import UsageError


class Misfit(UsageError):
    """A value that can't be read as what it stands for. The message is a clause that says why."""


def as_numbers(value: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise Misfit(f"{name} mixes numbers and arrays, or arrays of different shapes") from None
    if array.dtype.kind in "biuf":
        return array
    # A row of a table with columns of several types is an array of objects.
    if array.dtype.kind == "O" and all(isinstance(x, Real | np.bool_) for x in array.flat):
        return array.astype(np.float64)
    raise Misfit(f"{name} must be numbers, and is {reprlib.repr(value)}")


def one_number(value: Any, name: str) -> float:
    array = as_numbers(value, name)
    if array.size != 1:
        raise Misfit(f"{name} must be one number, and has shape {array.shape}")
    return array.item()


def as_flag(value: Any, name: str) -> bool:
    number = 0 if value is None else one_number(value, name)
    if number not in (0, 1):
        raise Misfit(f"{name} must be True or False, and is {number}")
    return bool(number)

"""Environment variables that other libraries read, set only for as long as we need them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def default_variables(**values: str) -> Iterator[None]:
    """Set those that the user hasn't."""
    unset = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)

"""Frozen dataclasses that JAX can trace, and their arrays by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

T = TypeVar("T")


def static() -> Any:
    """A field that describes the computation, and holds no array."""
    return dataclasses.field(metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def _name(path: Any, prefix: str) -> str:
    return prefix + jax.tree_util.keystr(path, simple=True, separator=".")


def to_named(tree: Any, prefix: str = "") -> dict[str, np.ndarray]:
    """Names such as `critics.0.hidden.1.weight`. They are part of the run format."""
    return {_name(path, prefix): np.asarray(x) for path, x in jax.tree.leaves_with_path(tree)}


def from_named(like: T, arrays: Mapping[str, np.ndarray], prefix: str = "") -> T:
    return jax.tree.map_with_path(lambda path, _: arrays[_name(path, prefix)], like)

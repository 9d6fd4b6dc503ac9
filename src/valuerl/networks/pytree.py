"""Frozen dataclasses that JAX can trace, and their arrays by name."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, dataclass_transform

import jax
import numpy as np


def static() -> Any:
    """A field that describes the computation, and holds no array."""
    return dataclasses.field(metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static, dataclasses.field))
def pytree[T](cls: type[T]) -> type[T]:
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


@pytree
class Fixed:
    """Arrays that are stored with a network, and never trained."""

    arrays: Any


def _is_fixed(node: Any) -> bool:
    return isinstance(node, Fixed)


def trainable(tree: Any) -> Any:
    return jax.tree.map(lambda x: None if _is_fixed(x) else x, tree, is_leaf=_is_fixed)


def retrained[T](tree: T, trained: Any) -> T:
    """The tree with new values for its `trainable` part."""
    return jax.tree.map(lambda x, new: x if _is_fixed(x) else new, tree, trained, is_leaf=_is_fixed)


def misfit(expected: Mapping[str, Any], found: Mapping[str, Any]) -> str | None:
    """The first difference between two sets of named arrays, if there is one."""
    for name in {**expected, **found}:
        if name not in found or name not in expected:
            return f"{name} is {'missing' if name in expected else 'new'}"
        a, b = expected[name], found[name]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"{name} is {b.dtype}{list(b.shape)}, and was {a.dtype}{list(a.shape)}"
    return None


def _name(path: Any, prefix: str) -> str:
    return prefix + jax.tree_util.keystr(path, simple=True, separator=".")


def by_name(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Names such as `critics.0.hidden.1.weight`. They are part of the run format."""
    return {_name(path, prefix): x for path, x in jax.tree.leaves_with_path(tree)}


def to_named(tree: Any, prefix: str = "") -> dict[str, np.ndarray]:
    return {name: np.asarray(x) for name, x in by_name(tree, prefix).items()}


def from_named[T](like: T, arrays: Mapping[str, np.ndarray], prefix: str = "") -> T:
    return jax.tree.map_with_path(lambda path, _: arrays[_name(path, prefix)], like)


def when[T](due: Any, change: Callable[[T], T], state: T) -> T:
    """`lax.cond` as a loop of no or one turn: in place, and under `vmap` idle if no run is due."""
    return jax.lax.while_loop(lambda x: x[0], lambda x: (False, change(x[1])), (due, state))[1]

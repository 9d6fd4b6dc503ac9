"""The leading axis of runs, which lets one compiled call serve several of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,  # Where the CPU has such vectors. XLA stops at 256.
    "xla_gpu_deterministic_ops": True,
}


@dataclass(frozen=True)
class RunAxis:
    """A lone run's arrays go without the axis: under `vmap`, each branch and loop costs more."""

    size: int = 1

    def compile(self, function: Callable[..., Any], donate: tuple[int, ...] = ()) -> Any:
        return jax.jit(self.map(function), donate_argnums=donate, compiler_options=COMPILER_OPTIONS)

    def map(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.size == 1 else jax.vmap(function)

    def stack[T](self, trees: Mapping[int, T]) -> T:
        """From each run's tree, by its place. One of them stands in for any run that has left."""
        stand_in = next(iter(trees.values()))
        if self.size == 1:
            return stand_in
        each = [jax.tree.leaves(trees.get(run, stand_in)) for run in range(self.size)]
        stack = partial(_stack, np) if _on_host(stand_in) else _stack_on_device
        return jax.tree.unflatten(jax.tree.structure(stand_in), stack(each))

    def pick[T](self, tree: T, run: int) -> T:
        if self.size == 1:
            return tree
        return (_pick if _on_host(tree) else _pick_on_device)(tree, run)

    def unstack[T](self, tree: T) -> list[T]:
        """Every run's tree, for the cost of one call."""
        return [tree] if self.size == 1 else _unstack(tree, self.size)

    def repeat[T](self, make: Callable[[], T]) -> T:
        """What `make` gives, for every run, with no copy of it on the way."""
        return jax.jit(make if self.size == 1 else jax.vmap(make, axis_size=self.size))()

    def place(self, run: int) -> tuple[int, ...]:
        """What an index into a run's arrays begins with."""
        return () if self.size == 1 else (run,)

    def put[T](self, tree: T | None, run: int, part: T) -> T:
        """Uses `tree` up. Where there is none yet, the part fills every place."""
        if self.size == 1 or tree is None:
            return jax.device_put(self.stack({run: part}))
        leaves, structure = jax.tree.flatten(tree)
        return jax.tree.unflatten(structure, _put(leaves, run, jax.tree.leaves(part)))


def _on_host(tree: Any) -> bool:
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def _stack(xp: Any, each: list[list[Any]]) -> list[Any]:
    return [xp.stack(leaves) for leaves in zip(*each, strict=True)]


def _pick[T](tree: T, run: int) -> T:
    return jax.tree.map(lambda x: x[run], tree)


_stack_on_device, _pick_on_device = jax.jit(partial(_stack, jnp)), jax.jit(_pick)


@partial(jax.jit, static_argnums=1)
def _unstack[T](tree: T, size: int) -> list[T]:
    return [_pick(tree, run) for run in range(size)]


@partial(jax.jit, donate_argnums=0)
def _put(leaves: list[Any], run: int, parts: list[Any]) -> list[Any]:
    return [leaf.at[run].set(part) for leaf, part in zip(leaves, parts, strict=True)]

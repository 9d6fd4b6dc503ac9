"""Seeds that train together under `vmap`, which fills a GPU that one small network can't.

Each seed is an ordinary run in a thread of its own. Their compiled calls wait for each other, and
are then made as one.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

COMPILER_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,  # Where the CPU has such vectors. XLA stops at 256.
    "xla_gpu_deterministic_ops": True,
}
_COHORT: ContextVar["Cohort | None"] = ContextVar("cohort", default=None)


def compile_for_rounds(
    name: str, function: Callable[..., Any], donate: tuple[int, ...] = ()
) -> Any:
    """`jax.jit`, or in a cohort a call that all of its members share under this name."""
    if cohort := _COHORT.get():
        return cohort.shared(name, function)
    return jax.jit(function, donate_argnums=donate, compiler_options=COMPILER_OPTIONS)


def in_cohort() -> bool:
    return _COHORT.get() is not None


class Cohort:
    """Its members' settings must differ in the seed alone."""

    def __init__(self, size: int) -> None:
        self._size = self._present = size
        self._lock = threading.Lock()
        self._compiled: dict[str, Any] = {}
        self._waiting: list[tuple[str, tuple[Any, ...], Future[Any]]] = []

    @contextmanager
    def member(self) -> Iterator[None]:
        """Each member's thread enters this once. The others go on when it leaves."""
        token = _COHORT.set(self)
        try:
            yield
        finally:
            _COHORT.reset(token)
            with self._lock:
                self._present -= 1
                self._call_if_all_wait()

    def shared(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        batched = jax.jit(partial(_as_one, function), compiler_options=COMPILER_OPTIONS)
        self._compiled.setdefault(name, batched)

        def call(*arguments: Any) -> Any:
            answer: Future[Any] = Future()
            with self._lock:
                self._waiting.append((name, arguments, answer))
                self._call_if_all_wait()
            return answer.result()

        return call

    def _call_if_all_wait(self) -> None:
        if len(self._waiting) < self._present:
            return
        waiting, self._waiting = self._waiting, []
        for name, compiled in list(self._compiled.items()):
            calls = [call[1:] for call in waiting if call[0] == name]
            # Padded to the full size, so that a member's leaving forces no compilation.
            padded = [arguments for arguments, _ in (calls * self._size)[: self._size]]
            try:
                results = compiled(padded) if calls else []
            except Exception as error:
                for _, answer in calls:
                    answer.set_exception(error)
            else:
                for (_, answer), result in zip(calls, results, strict=False):
                    answer.set_result(result)


def _as_one(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> list[Any]:
    results = jax.vmap(function)(*jax.tree.map(lambda *each: jnp.stack(each), *calls))
    return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(calls))]

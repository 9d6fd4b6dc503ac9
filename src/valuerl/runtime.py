"""The process that JAX runs in."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import psutil

CACHE_BYTES = 2**30


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def free_memory() -> int:
    return psutil.virtual_memory().available


@contextmanager
def default_variables(**values: str) -> Iterator[None]:
    """Set the environment variables that the user hasn't, for as long as a library needs them."""
    unset = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


def has_accelerator() -> bool:
    """Whether JAX computes on one: there is one, and this is no `on_cpu` block."""
    import jax

    return jax.default_backend() != "cpu" and jax.default_device.value != "cpu"


def on_cpu(wanted: bool = True) -> AbstractContextManager[None]:
    """Keep this thread's work off any accelerator, unless JAX_PLATFORMS rules the CPU out."""
    import jax

    allowed = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    return jax.default_device("cpu") if wanted and allowed else nullcontext()


def start_jax(*, wide: bool = False) -> None:
    """Set JAX up for many small calls, and give it all cores only if the networks are `wide`.

    JAX reads these once in a process, so the first caller decides. They change speed alone.
    """
    # A study's workers share one GPU, so none may take it all at once.
    wanted = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if not wide:
        wanted["PJRT_NPROC"] = "1"  # Sharing a small matrix between threads is slower.
    with default_variables(**wanted):
        _start()


@cache
def _start() -> None:
    import jax
    from platformdirs import user_cache_dir

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", user_cache_dir("valuerl"))
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.devices()

"""The process that JAX runs in."""

import os
from functools import cache

import psutil

CACHE_BYTES = 2**30


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def free_memory() -> int:
    return psutil.virtual_memory().available


def has_accelerator() -> bool:
    import jax

    return jax.default_backend() != "cpu"


def start_jax(*, wide: bool = False) -> None:
    """Set JAX up for many small calls, and give it all cores only if the networks are `wide`.

    JAX reads these once in a process, so the first caller decides. They change speed alone.
    """
    # A study's workers share one GPU, so none may take it all at once.
    wanted = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if not wide:
        wanted["PJRT_NPROC"] = "1"  # Sharing a small matrix between threads is slower.
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        _start()
    finally:
        for name in added:
            del os.environ[name]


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

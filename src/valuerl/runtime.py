"""The process that JAX runs in."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from random import SystemRandom

import psutil

from valuerl.cgroups import memory_left_in_cgroups

GPU_SHARE = "0.9"  # Of its memory that a process may grow to. JAX's own limit is 0.75.


def usable_cores() -> list[int]:
    """Those that this process may run on, or as many of them as a container's quota pays for."""
    from loky import cpu_count

    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(cpu_count())
    # Not the first few, or every container on the host would pin its workers to the same ones.
    return sorted(SystemRandom().sample(list(allowed), cpu_count()))


def free_memory() -> int:
    return min([psutil.virtual_memory().available, *memory_left_in_cgroups()])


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


def on_this_device[T](function: Callable[..., T]) -> Callable[..., T]:
    """For another thread to call, which an `on_cpu` block would not reach."""
    accelerated = has_accelerator()

    def call(*arguments: object) -> T:
        with on_cpu(not accelerated):
            return function(*arguments)

    return call


def start_jax(*, wide: bool = False) -> None:
    """Set JAX up for many small calls, and give it all cores only if the networks are `wide`.

    JAX reads these once in a process, so the first caller decides.
    """
    threads = len(usable_cores()) if wide else 1  # Sharing a small matrix between them is slower.
    # A study's workers share one GPU, so none may take it all at once.
    variables = {"PJRT_NPROC": str(threads), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses both names at once.
        variables["XLA_CLIENT_MEM_FRACTION"] = GPU_SHARE
    with default_variables(**variables):
        _start()


@cache
def _start() -> None:
    import jax

    from valuerl.compilations import keep_compilations

    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        keep_compilations()
    jax.devices()


def one_lapack_thread() -> AbstractContextManager[object]:
    """JAX finds eigenvectors with SciPy's LAPACK, whose rounding depends on its threads."""
    import scipy.linalg  # noqa: F401 (Only a library that is loaded can be limited.)
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "blas")

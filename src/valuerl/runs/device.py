"""Where a run learns, and whether it fits there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import jax

from valuerl.errors import UsageError
from valuerl.networks.convolution import has_large_images
from valuerl.runtime import free_memory, has_accelerator, on_cpu, start_jax
from valuerl.storage.folder import Record

LEAST_PRODUCTS_FOR_GPU = 10_000_000  # Multiplications in one pass over a batch.
USABLE = 0.95  # Of the memory that is free.


def wants_gpu(record: Record) -> bool:
    """A small network acts and learns sooner on a CPU than a call to a GPU returns."""
    s, spaces = record.settings, record.spaces
    if s.device != "auto":
        return s.device == "gpu"
    widths = [spaces.width, *s.hidden, spaces.actions.size]
    products = s.batch_size * sum(a * b for a, b in pairwise(widths))
    return spaces.has_images or products >= LEAST_PRODUCTS_FOR_GPU


@contextmanager
def on_device(record: Record, replay_bytes: int, runs: int = 1) -> Iterator[None]:
    """Start JAX on the runs' device, and refuse replays that this can't hold."""
    start_jax(wide=has_large_images(record.spaces))
    with on_cpu(runs == 1 and not wants_gpu(record)):
        if free := free_gpu_memory():
            check_memory(runs * replay_bytes, free, "the GPU")
        else:
            check_memory(runs * replay_bytes, free_memory(), "this machine")
        yield


def lacks_its_gpu(record: Record) -> bool:
    return record.settings.device == "gpu" and not has_accelerator()


def free_gpu_memory() -> int:
    """What this process may still take. 0 without a GPU."""
    return _free_on(jax.devices()[0]) if has_accelerator() else 0


def find_gpus() -> dict[str, int]:
    """What a process may take of each, by its name in CUDA_VISIBLE_DEVICES."""
    start_jax(wide=True)  # Left to itself, JAX would take most of each for this process.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else None
    devices = jax.local_devices() if has_accelerator() else []
    return {
        names[x.local_hardware_id] if names else str(x.local_hardware_id): _free_on(x)
        for x in devices
    }


def _free_on(device: Any) -> int:
    stats = device.memory_stats()
    return stats["bytes_limit"] - stats["bytes_in_use"] if stats else 0


def check_memory(replay_bytes: int, free: int, place: str) -> None:
    if replay_bytes > USABLE * free:
        raise UsageError(
            f"The replay needs {replay_bytes / 1e9:,.1f} GB, and {place} has {free / 1e9:,.1f} GB "
            "free. Lower replay_size."
        )

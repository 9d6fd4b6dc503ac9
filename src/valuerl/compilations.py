"""valuerl's compiled programs, kept on disk between processes.

JAX's own cache never replaces an entry that a kill cut short, reads every entry's age before each
write, and serves the whole process. So valuerl gives JAX this store, for its own programs alone.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path
from traceback import walk_stack
from zlib import crc32

import jax
from jax._src import compilation_cache
from platformdirs import user_cache_path

CACHE_BYTES = 2**30
SHELVES = 64  # Each has its share of the bytes, so a write looks at only this part of the entries.
_CHECKSUM_BYTES = 4


class Store:
    """It needs no lock: an entry that is half written, or written by two at once, is a miss."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            content = self._file(key).read_bytes()
            program = content[_CHECKSUM_BYTES:]
            if content[:_CHECKSUM_BYTES] == _checksum(program):
                with suppress(OSError):  # A read-only cache is still of use.
                    os.utime(self._file(key))
                return program
        return None

    def put(self, key: str, program: bytes) -> None:
        file = self._file(key)
        with suppress(OSError):  # A full or read-only disk costs only the next compilation.
            file.parent.mkdir(parents=True, exist_ok=True)
            _drop_least_recent(file.parent, keep=CACHE_BYTES // SHELVES - len(program))
            file.write_bytes(_checksum(program) + program)

    def _file(self, key: str) -> Path:
        return self._folder / str(crc32(key.encode()) % SHELVES) / key


def keep_compilations() -> None:
    store = Store(user_cache_path("valuerl") / "programs")
    hosts_store = compilation_cache._get_cache
    # JAX has no public way to choose the store.
    compilation_cache._get_cache = lambda backend: (  # type: ignore[assignment]
        store if _called_by_valuerl() else hosts_store(backend)  # type: ignore[return-value]
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _called_by_valuerl() -> bool:
    """Whose code called into JAX. A user's callback or environment is not ours, even in a run."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    packages = (module.partition(".")[0] for module in modules if module != __name__)
    callers = (name for name in packages if name != "jax" and name not in sys.stdlib_module_names)
    return next(callers, None) == "valuerl"


def _checksum(program: bytes) -> bytes:
    return crc32(program).to_bytes(_CHECKSUM_BYTES)


def _drop_least_recent(shelf: Path, keep: int) -> None:
    stats = {file: file.stat() for file in shelf.iterdir()}
    for file in sorted(stats, key=lambda file: stats[file].st_mtime_ns, reverse=True):
        keep -= stats[file].st_size
        if keep < 0:
            file.unlink(missing_ok=True)

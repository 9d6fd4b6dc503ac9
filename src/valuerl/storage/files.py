"""Files that are whole or absent, and that show their damage."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from valuerl.errors import RunError, UsageError
from valuerl.interrupts import unwinding_on_sigterm
from valuerl.storage.migrations import migrated_arrays, migrated_facts

FORMAT = 3
PARTIAL = ".partial-"


class Damaged(UsageError):
    """A stored file is missing, or what it holds makes no sense."""

    path: Path

    def at(self, path: Path) -> "Damaged":
        self.path = path
        return self


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the cause if the disk refuses."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise RunError(f"Can't write {path}: {cause}.") from None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file if what it holds makes no sense."""
    try:
        yield
    except UsageError:
        raise
    except FileNotFoundError:
        raise Damaged(f"Can't read {path}: it is missing.").at(path) from None
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror or error}.") from None
    except (SafetensorError, ValueError, LookupError, TypeError) as error:
        raise Damaged(f"{path} is damaged: {str(error).splitlines()[0]}").at(path) from None


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """A hidden folder in `folder`, for this writer alone. Only SIGKILL can leave it behind."""
    with unwinding_on_sigterm(), tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as drafts:
        yield Path(drafts)


def clear_drafts(folder: Path) -> None:
    """Remove what killed writers left. The caller must be the only one who writes this folder."""
    for path in folder.glob(f"{PARTIAL}*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write to the yielded path. It takes the place of `path` only once it is whole on disk."""
    with writing(path), drafting(path.parent) as drafts:
        yield (draft := drafts / path.name)
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)  # A private file stays private.
        draft.replace(path)


def set_aside(paths: Iterable[Path], folder: Path) -> Path:
    """Move what must make way into the first free one of `folder`, `folder`-2, ..."""
    with writing(folder):
        folder = new_folder(folder)
        for path in paths:
            path.rename(folder / path.name)
    return folder


def new_folder(path: Path) -> Path:
    """Make the first free one of `path`, `path`-2, ... No two processes get the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    candidates = (path.with_name(path.name + (f"-{n}" if n > 1 else "")) for n in count(1))
    return next(filter(_claim, candidates))


def _claim(path: Path) -> bool:
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Make a folder at the yielded path. It takes the place of `path` only once it is whole.

    What the old folder has under a name that the new one nowhere has is the user's, and stays.
    """
    with writing(path), drafting(path.parent) as drafts:
        yield (draft := drafts / "new")
        if not path.exists():
            draft.rename(path)
            return
        known = {entry.name for entry in draft.rglob("*")}
        # Outside the drafts, so that no failure from here on deletes it.
        old = set_aside([path], path.with_name(f"{path.name}-replaced")) / path.name
        draft.rename(path)
        for entry in [entry for entry in old.iterdir() if entry.name not in known]:
            entry.rename(path / entry.name)
        shutil.rmtree(old.parent)


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this valuerl reads up to {FORMAT}. Upgrade valuerl."
        )


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], facts: Mapping[str, Any]) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"format": FORMAT, "crc32": _checksum(arrays, facts), "facts": facts}
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode
        save_file(arrays, partial, {"valuerl": json.dumps(header)})
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask.


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    with reading(path), safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["valuerl"])
        check_format(header["format"], path)
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(arrays, header["facts"]) != header["crc32"]:
            raise ValueError("its checksum doesn't match")
        version = header["format"]
        return migrated_arrays(version, arrays), migrated_facts(version, header["facts"])


def _checksum(arrays: Mapping[str, np.ndarray], facts: Mapping[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(facts).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, zlib.crc32(name.encode(), checksum))
    return checksum

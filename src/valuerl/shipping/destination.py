"""The file that a command is asked to write."""

import os
from collections.abc import Collection
from pathlib import Path

from valuerl.errors import UsageError
from valuerl.storage.folder import PathLike


def destination(out: PathLike, suffixes: Collection[str]) -> Path:
    """The path `out`, if such a file can be written there."""
    path = Path(out).expanduser()
    try:
        path = Path(os.path.realpath(path)) if path.is_symlink() else path  # The link stays.
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Name a {' or '.join(suffixes)} file.")
        if path.suffix.lower() not in suffixes:
            raise UsageError(f"The name of {path} must end in {' or '.join(suffixes)}.")
        if not path.parent.is_dir():
            raise UsageError(f"Can't write {path}: there is no folder {path.parent}.")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise UsageError(f"Can't write {path}: it is read-only, or no ordinary file.")
    except OSError as error:
        raise UsageError(f"Can't write {path}: {error.strerror}.") from None
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"Can't write {path}: its folder is read-only. Choose another with --out.")
    return path

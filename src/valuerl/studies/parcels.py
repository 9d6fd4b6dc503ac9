"""A run's folder on its way between machines, as the files that have changed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from valuerl.storage.files import replacing, writing
from valuerl.storage.folder import RunFolder

Files = Mapping[str, bytes | None]  # By relative path. None for one that is gone.


@dataclass(frozen=True)
class Parcel:
    files: Files = field(default_factory=dict)
    steps: int = 0
    ended: bool = False
    failure: str | None = None
    lost: bool = False  # It ended through no fault of its own, and can go on elsewhere.

    def then(self, later: "Parcel") -> "Parcel":
        return replace(later, files={**self.files, **later.files})


class Packer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: dict[str, tuple[int, int, int]] = {}

    def changes(self) -> Files:
        """Since the last call. The first gives every file."""
        folder, before = self._folder, self._seen
        paths = (path for path in folder.rglob("[!.]*") if path.is_file())
        self._seen = now = {path.relative_to(folder).as_posix(): stamp(path) for path in paths}
        changed = {
            name: (folder / name).read_bytes() for name in now if now[name] != before.get(name)
        }
        return {**dict.fromkeys(before.keys() - now.keys()), **changed}


def stamp(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


def unpack(files: Files, folder: Path) -> None:
    """In the order in which a run writes them, so that a kill midway leaves one that resumes."""
    run = RunFolder(folder)
    last = [run.state_file, run.policy_file, run.result_file]
    present = {folder / name: content for name, content in files.items() if content is not None}
    with writing(folder):
        folder.mkdir(exist_ok=True)
        for path in sorted(present, key=lambda path: last.index(path) if path in last else -1):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                draft.write_bytes(present[path])
        for path in {folder / name for name in files} - present.keys():
            path.unlink(missing_ok=True)

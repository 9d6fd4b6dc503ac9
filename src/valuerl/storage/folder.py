"""The layout of a run's folder. Reading it needs no JAX."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field

from valuerl.errors import UsageError
from valuerl.settings.schema import Resolved
from valuerl.spaces.described import Spaces
from valuerl.storage.files import FORMAT, check_format, new_folder, read_json, reading, write_json
from valuerl.storage.migrations import migrated_record

PathLike = str | os.PathLike[str]
FIGURE_NAME = r"^[^\W\d]\w{0,59}$"  # Reports put it into the names of files.
FigureName = Annotated[str, Field(pattern=FIGURE_NAME)]
LOCK = ".lock"
STATE = "state.safetensors"
RESULT_KEYS = {"steps", "updates", "wall_seconds", "final"}
PACKAGES = (
    "valuerl",
    "jax",
    "jaxlib",
    "optax",
    "numpy",
    "gymnasium",
    "ale-py",
    "envpool",
    "gymnax",
)


class Record(BaseModel):
    """run.json: what was asked for."""

    format: int = FORMAT
    env: str | None  # None for a function or an instance.
    env_name: str
    has_eval_env: bool = False
    protocol: str
    solved_at: float | None
    settings: Resolved
    spaces: Spaces
    figures: tuple[FigureName, ...] = ()  # The algorithm's own columns of the training log.
    log_digest: str | None = None  # Of the steps that were read from `data`.
    has_env: bool = True
    versions: dict[str, str]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def open(path: PathLike) -> "RunFolder":
        folder = RunFolder(Path(path).expanduser())
        if not folder.record_file.is_file():
            reason = "it has no run.json" if folder.path.exists() else "there is no such folder"
            raise UsageError(f"{folder.path} is not a run: {reason}.")
        return folder

    @staticmethod
    def create(out: PathLike | None, name: str) -> "RunFolder":
        """The folder `out`, or else the first free one of runs/name, runs/name-2, ..."""
        try:
            if out is not None:
                Path(out).expanduser().mkdir(parents=True, exist_ok=True)
                return RunFolder(Path(out).expanduser())
            return RunFolder(new_folder(Path("runs", slug(name))))
        except OSError as error:
            raise UsageError(f"Can't make the folder {error.filename}: {error.strerror}.") from None

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def result_file(self) -> Path:
        """Exists exactly when the run has finished."""
        return self.path / "result.json"

    @property
    def policy_file(self) -> Path:
        return self.path / "policy.safetensors"

    @property
    def checkpoint_folder(self) -> Path:
        return self.path / "checkpoint"

    @property
    def state_file(self) -> Path:
        """Replacing it commits a checkpoint."""
        return self.checkpoint_folder / STATE

    def check_unused(self) -> None:
        if self.record_file.exists():
            raise UsageError(
                f"{self.path} already holds a run, and train never overwrites one. Continue it "
                "with resume, or choose another folder."
            )
        if any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise UsageError(f"{self.path} is not empty. Choose a new folder for the run.")

    def record(self) -> Record:
        content = read_json(self.record_file)
        with reading(self.record_file):
            check_format(content["format"], self.path)
            return Record(**migrated_record(content))

    def write_record(self, record: Record) -> None:
        content = record.model_dump(mode="json")
        content |= {"format": FORMAT, "settings": record.settings.in_use()}
        write_json(self.record_file, content)

    def result(self) -> dict[str, Any] | None:
        return read_json(self.result_file) if self.result_file.exists() else None

    def sound_result(self) -> dict[str, Any] | None:
        """None for a damaged result too, which finishing the run again will mend."""
        with suppress(UsageError):
            if (result := self.result()) and result.keys() >= RESULT_KEYS:
                return result
        return None


def run_or_file(file: Path) -> Path:
    """The run that holds a policy's file, or else the file. No code is imported from there."""
    return file.parent if RunFolder(file.parent).record_file.exists() else file


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, however it ends."""
    lock = FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another process is writing {folder}.") from None
    except OSError as error:
        raise UsageError(f"Can't write in {folder}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def slug(name: str) -> str:
    """A name that is one safe path component."""
    return re.sub(r"[^\w.=-]+", "-", name).strip("-.")[:60] or "unnamed"


def package_versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    versions = {name: package.version for name, package in found.items() if package}
    return {"python": platform.python_version(), **versions}

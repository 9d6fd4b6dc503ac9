"""study.json: which runs make up a study. A study writes it, and a report reads it."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from valuerl.storage.files import FORMAT, check_format, read_json, reading, write_json

MANIFEST = "study.json"


class Disturbance(BaseModel):
    kind: Literal["state_noise", "action_disturb"]
    level: float
    file: str  # In the run's folder, once scored: an evaluation, as `evaluate --json` prints it.


class Entry(BaseModel):
    env: str
    variant: str
    seed: int
    folder: str  # Relative to the study. It may not exist yet, and variants may share it.
    error: str | None = None  # Why the run failed, if it did.
    robustness: list[Disturbance] = []
    made_from: dict[str, str] = {}  # A digest of each part of what decides its result.
    copied_from: str | None = None  # The study beside this one that trained it.


class Manifest(BaseModel):
    format: int = FORMAT
    name: str
    description: str = ""
    runs: list[Entry]  # Environments and variants first appear in the order of the study's file.

    @staticmethod
    def read(folder: Path) -> "Manifest":
        content = read_json(folder / MANIFEST)
        with reading(folder / MANIFEST):
            check_format(content["format"], folder)
            return Manifest(**content)

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.model_dump(mode="json"))

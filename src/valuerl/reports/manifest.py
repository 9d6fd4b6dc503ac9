"""study.json: a study's runs, questions and trials. A study writes it, and a report reads it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from valuerl.storage.files import FORMAT, check_format, read_json, reading, write_json

MANIFEST = "study.json"
Scale = Literal["between", "log", "choices"]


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

    @property
    def name(self) -> str:
        return Path(self.folder).name


class Question(BaseModel, frozen=True):
    env: str
    variant: str
    against_env: str
    against: str
    measure: str
    margin: float  # A smaller difference counts as alike.

    @property
    def sides(self) -> list[tuple[str, str]]:
        return [(self.env, self.variant), (self.against_env, self.against)]


class Design(BaseModel):
    """How a study reaches its verdicts."""

    questions: list[Question]
    seeds: list[int]  # In the order in which they are added.
    looks: list[int]  # How many of them each look rests on.
    levels: list[float]  # Of each look's interval.
    revised: bool = False  # Whether it was changed after some of its seeds had been trained.


class TrialRun(BaseModel):
    bars: list[float]  # What it must score at each rung to go on.
    entry: Entry | None = None  # None if its settings don't go together.
    state: Literal["unfinished", "finished", "pruned", "failed"] = "unfinished"
    error: str | None = None
    budget: int = 0
    steps: int = 0
    rungs: list[float] = []  # Its best evaluation so far, at each rung that it reached.
    score: float | None = None  # The search's measure or, if it was pruned, the last of `rungs`.


class Trial(BaseModel):
    point: dict[str, int | float]  # For each setting a number, or the place of a choice.
    settings: dict[str, Any] = {}  # The searched ones that it used.
    runs: dict[str, TrialRun]  # By environment.

    @property
    def has_ended(self) -> bool:
        return all(run.state != "unfinished" for run in self.runs.values())


class Search(BaseModel):
    variant: str
    key: str  # A digest of all that decides its trials.
    measure: str
    planned: int
    scales: dict[str, Scale]
    trials: list[Trial] = []
    winner: int | None = None
    importance: dict[str, float] = {}
    best: dict[str, Any] = {}  # The winner's searched settings.
    settings: dict[str, dict[str, Any]] = {}  # All that its runs are given, by environment.

    @property
    def tuned(self) -> str:
        """The variant under which the winner is scored."""
        return f"{self.variant} tuned"

    @property
    def ended_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.has_ended]

    @property
    def runs(self) -> list[TrialRun]:
        return [run for trial in self.trials for run in trial.runs.values()]


class Manifest(BaseModel):
    format: int = FORMAT
    name: str
    description: str = ""
    runs: list[Entry]  # Environments and variants first appear in the order of the study's file.
    design: Design | None = None
    searches: list[Search] = []

    def asks_the_same_as(self, other: "Manifest") -> bool:
        ours, theirs = (x and (x.questions, x.seeds, x.looks) for x in (self.design, other.design))
        return ours == theirs

    def failures(self) -> list[Entry]:
        """A search expects some trials to fail. They count only if that left it with no winner."""
        lost = [run for search in self.searches if search.winner is None for run in search.runs]
        trials = [x.entry.model_copy(update={"error": x.error}) for x in lost if x.entry]
        return [entry for entry in (*self.runs, *trials) if entry.error]

    @staticmethod
    def read(folder: Path) -> "Manifest":
        content = read_json(folder / MANIFEST)
        with reading(folder / MANIFEST):
            check_format(content["format"], folder)
            return Manifest(**content)

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST, self.model_dump(mode="json"))

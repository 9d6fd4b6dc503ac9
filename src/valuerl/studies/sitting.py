"""One call's work on a study's folder: what it finds done, what it queues, and study.json."""

from collections import Counter
from pathlib import Path

from valuerl.figures import counted
from valuerl.reports.decisions import too_few_seeds
from valuerl.reports.manifest import Manifest
from valuerl.reports.text import listed
from valuerl.storage.folder import RunFolder
from valuerl.studies.agenda import Agenda
from valuerl.studies.jobs import Job
from valuerl.studies.stored import (
    adopt_from_siblings,
    is_extended,
    is_finished,
    is_swept,
    make_way,
    set_aside_damaged_manifest,
    stored_study,
)
from valuerl.studies.work import DAMAGED


class Sitting:
    def __init__(self, agenda: Agenda, folder: Path) -> None:
        self.agenda, self._folder, self.runs = agenda, folder, folder / "runs"
        self.queue: list[Job] = []  # It only grows.
        self.reused: dict[str, str | None] = {}  # Each with the study that this call copied from.
        self._ended: dict[str, str | None] = {}
        self._copied_from: dict[str, str | None] = {}

    def open(self) -> list[str]:
        """Go as far as the stored runs lead. Returns what to tell the user."""
        folder, manifest = self._folder, self.agenda.manifest
        if before := stored_study(folder):
            self._copied_from = {entry.name: entry.copied_from for entry in before.runs}
            self.agenda.take_up(before)
            self._advance()
            self._mark_a_revision(before)
            news = make_way(folder, before, manifest)
        else:
            news = set_aside_damaged_manifest(folder)
            manifest.write(folder)  # First, or a killed call would leave runs with no study.
            self._advance()
        self._write()
        runs = counted(len(self.reused.keys() | {job.name for job in self.queue}), "run")
        so_far = " so far" if self.queue and self.agenda.prospects() else ""
        opening = f"Study {manifest.name}: {runs}{so_far}, {len(self.queue)} to do, in {folder}"
        warnings = too_few_seeds(manifest.design) if manifest.design and self.queue else ()
        return [*filter(None, [opening, news, self._reuse(), self._damage()]), *warnings]

    def note(self, job: Job, error: str | None) -> None:
        """A job has ended. The queue gains what that calls for."""
        self._ended[job.name] = error
        if error or self.agenda.prospects():
            self._advance()
            self._write()

    def _advance(self) -> None:
        self.runs.mkdir(exist_ok=True)
        while jobs := self.agenda.more(self._ended, self._folder):
            for job in jobs:
                run = self.runs / job.name
                if origin := adopt_from_siblings(job, run):
                    self._copied_from[job.name] = origin
                if is_finished(job, run):
                    self.reused[job.name] = origin
                if job.name in self.reused and is_swept(job, run):
                    self._ended[job.name] = None
                else:
                    self.queue.append(job)

    def _write(self) -> None:
        for entry in self.agenda.manifest.runs:
            entry.error = self._ended.get(entry.name)
            entry.copied_from = self._copied_from.get(entry.name)
        self.agenda.manifest.write(self._folder)

    def _mark_a_revision(self, before: Manifest) -> None:
        """Other questions, looks or winners for seeds that have been seen: the report says so."""
        now = self.agenda.manifest
        if now.design and any(entry.name in self.reused for entry in before.runs):
            searches = {(search.key, search.planned) for search in now.searches}
            won = {(x.key, x.planned) for x in before.searches if x.winner is not None}
            was_revised = before.design is not None and before.design.revised
            is_same = now.asks_the_same_as(before) and won <= searches
            now.design.revised = was_revised or not is_same

    def _reuse(self) -> str | None:
        origins = Counter(self.reused[name] for name in sorted(self.reused)).items()
        parts = [f"{n:,} copied from {x}" if x else f"{n:,} already here" for x, n in origins]
        if not parts:
            return None
        return f"Reused: {counted(len(self.reused), 'finished run')}, {listed(parts)}."

    def _damage(self) -> str | None:
        damaged = [
            job.name
            for job in self.queue
            if job.name not in self.reused
            and RunFolder(self.runs / job.name).result_file.exists()
            and not is_extended(job, self.runs / job.name)
        ]
        if not damaged:
            return None
        return (
            f"Damaged: {listed(damaged, 4)}. What can't be finished from its checkpoint is trained "
            f"again, and its files move to {DAMAGED} in its folder."
        )

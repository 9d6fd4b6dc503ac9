"""What a study finds on disk: runs to keep, runs to copy, and an earlier study to preserve."""

import shutil
from contextlib import suppress
from pathlib import Path

from valuerl.errors import UsageError
from valuerl.figures import counted
from valuerl.reports.manifest import MANIFEST, Entry, Manifest
from valuerl.reports.text import listed
from valuerl.storage.files import PARTIAL, Damaged, new_folder, replacing_folder, set_aside, writing
from valuerl.storage.folder import LOCK, RunFolder
from valuerl.studies.jobs import Job

EARLIER = "earlier"


def is_extended(job: Job, folder: Path) -> bool:
    with suppress(UsageError):  # No run, or a damaged one.
        return RunFolder(folder).record().settings.steps != job.steps
    return False


def is_finished(job: Job, folder: Path) -> bool:
    """Whether it has trained to the job's budget, and a report can read it."""
    from valuerl.reports.reading import check_finished

    with suppress(UsageError):
        check_finished(RunFolder(folder))
        return not is_extended(job, folder)
    return False


def is_scored(file: Path) -> bool:
    if not file.exists():  # A new run's worker is then spared the import of pandas.
        return False
    from valuerl.reports.reading import read_scored

    with suppress(UsageError):
        return bool(read_scored(file))
    return False


def is_swept(job: Job, folder: Path) -> bool:
    return all(is_scored(folder / file) for file in job.sweep)


def adopt_from_siblings(job: Job, folder: Path) -> str | None:
    """Copy the run from a study beside this one that has finished it. Returns that one's name."""
    if RunFolder(folder).record_file.exists():
        return None
    for run in sorted(folder.parents[2].glob(f"*/runs/{job.name}")):
        if is_finished(job, run):
            with replacing_folder(folder) as draft:
                shutil.copytree(run, draft, ignore=shutil.ignore_patterns(LOCK, f"{PARTIAL}*"))
            return run.parents[1].name
    return None


def stored_study(folder: Path) -> Manifest | None:
    """The study that this folder holds. Refuses a folder that holds something else."""
    if not (folder / MANIFEST).exists():
        if any(folder.glob("[!.]*")):
            raise UsageError(f"{folder} is not empty, and holds no study. Choose another folder.")
        return None
    try:
        return Manifest.read(folder)
    except Damaged:
        if not (folder / "runs").is_dir():  # Then that file may be anyone's.
            raise
        return None


def set_aside_damaged_manifest(folder: Path) -> str | None:
    if not (folder / MANIFEST).exists():
        return None
    aside = set_aside([folder / MANIFEST], folder / EARLIER)
    return f"{MANIFEST} was damaged. It is now in {aside}"


def make_way(folder: Path, before: Manifest, now: Manifest) -> str | None:
    """Keep the stored study reportable, if the new one drops any of its runs. Returns the news."""
    staying = {entry.folder for entry in _every_entry(now)}
    if now.design and now.asks_the_same_as(before):  # Its later looks will call for their seeds.
        cells = {(entry.env, entry.variant): entry.made_from for entry in now.runs}
        staying |= {x.folder for x in before.runs if cells.get((x.env, x.variant)) == x.made_from}
    dropped = [
        entry
        for entry in _every_entry(before)
        if entry.folder not in staying and RunFolder(folder / entry.folder).record_file.exists()
    ]
    if not dropped:
        return None
    earlier = before.model_copy(deep=True)
    for entry in _every_entry(earlier):
        entry.folder = f"../{entry.folder}"
    with writing(folder):
        earlier.write(aside := new_folder(folder / EARLIER))
    return (
        f"Not reused: {counted(len({entry.folder for entry in dropped}), 'stored run')}, "
        f"{_why(dropped, now.runs)}. Nothing is deleted, and the study as it was can be reported "
        f"from {aside}"
    )


def _every_entry(manifest: Manifest) -> list[Entry]:
    trials = (run.entry for search in manifest.searches for run in search.runs)
    return [*manifest.runs, *filter(None, trials)]


def _why(dropped: list[Entry], now: list[Entry]) -> str:
    made_from = {(entry.env, entry.variant, entry.seed): entry.made_from for entry in now}
    changed: dict[str, None] = {}
    for old in dropped:
        new = made_from.get((old.env, old.variant, old.seed), {})
        if new and not old.made_from:
            return "which an earlier valuerl trained"
        changed |= {part: None for part in new if new[part] != old.made_from.get(part)}
    return f"after a change in {listed(changed)}" if changed else "which the study no longer has"

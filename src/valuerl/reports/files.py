"""Putting a report's files in a folder that may hold the user's own."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from valuerl.errors import UsageError
from valuerl.reports.recognition import recognised
from valuerl.reports.text import listed
from valuerl.storage.files import read_json, reading, replacing, write_json, writing

LEDGER = ".report.json"
Files = Mapping[
    str, bytes | None
]  # By relative path. None for one that this report has no use for.
Ledger = dict[str, list[str]]  # For each file, the digests of what a report may have left there.


def write_report(home: Path, files: Files) -> None:
    """Replace the last report's files. One that was edited since is the user's, and stays."""
    try:
        _check_before_locking(home, files)
        home.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Can't make the folder {error.filename}: {error.strerror}.") from None
    with writing(home), FileLock(home / ".report.lock"):
        _replace(home, files, _ours(home, files))


def _check_before_locking(home: Path, files: Files) -> None:
    """A refusal then leaves not even a lock's file."""
    try:
        _ours(home, files)
    except UsageError:
        if not (home / LEDGER).exists():  # Otherwise it may have seen another writer midway.
            raise


def _replace(home: Path, files: Files, ours: Ledger) -> None:
    new = {name: content for name, content in files.items() if content is not None}
    digests = {name: [_digest(content)] for name, content in new.items()}
    with ExitStack() as drafts:  # No file takes its place until the disk has taken them all.
        for name, content in new.items():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            drafts.enter_context(replacing(home / name)).write_bytes(content)
        # Killed from here on, the next report knows both the old files and the new.
        either = {name: ours.get(name, []) + digests.get(name, []) for name in ours | digests}
        write_json(home / LEDGER, either)
    for name in (ours.keys() & files.keys()) - new.keys():
        (home / name).unlink()
    write_json(home / LEDGER, {name: ours[name] for name in ours.keys() - files.keys()} | digests)


def _ours(home: Path, files: Files) -> Ledger:
    """What reports have left in the folder. Refuses if anything else is in a new file's way."""
    present = {name: _digest_of(home / name) for name in files if _is_taken(home / name)}
    ledger = _ledger(home, [name for name, digest in present.items() if digest])
    ours = {name: digests for name, digests in ledger.items() if name not in files}
    clashes = []
    for name, digest in present.items():
        content = files[name]
        if digest in ledger.get(name, ()) or (content is not None and digest == _digest(content)):
            ours[name] = [digest]
        elif content is not None:
            clashes.append(name)
    needed = {folder for name in files if files[name] is not None for folder in Path(name).parents}
    for folder in sorted(needed - {Path()}):
        if _is_taken(home / folder) and not (home / folder).is_dir():
            clashes.append(str(folder))
    if clashes:
        raise UsageError(
            f"The report would overwrite what no report wrote, or what was edited since, in "
            f"{home}: {listed(clashes)}. Move that away, or choose another folder with --out. "
            "Nothing was changed."
        )
    return ours


def _ledger(home: Path, present: Collection[str]) -> Ledger:
    if not (path := home / LEDGER).exists():
        return {name: [_digest_of(home / name)] for name in recognised(home, present)}
    with reading(path):
        return TypeAdapter(Ledger).validate_python(read_json(path))


def _is_taken(path: Path) -> bool:
    return path.is_symlink() or path.exists()


def _digest_of(path: Path) -> str:
    """Empty for a link or a folder, which no report makes."""
    with reading(path):
        return _digest(path.read_bytes()) if path.is_file() and not path.is_symlink() else ""


def _digest(content: bytes) -> str:
    return sha256(content.replace(b"\r\n", b"\n")).hexdigest()  # Git may change the line ends.

"""Reading a run or a study from its folders, however far it has got."""

import io
from pathlib import Path

import numpy as np
import pandas as pd

from valuerl.errors import UsageError
from valuerl.reports.manifest import MANIFEST, Entry, Manifest
from valuerl.reports.results import Group, Result, Results, Scored, SeedRun, Status
from valuerl.storage.files import read_json, reading
from valuerl.storage.folder import Record, RunFolder
from valuerl.storage.logs import columns_of


def read_results(path: Path) -> Results:
    manifest = _manifest_of(path)
    envs = dict.fromkeys(entry.env for entry in manifest.runs)
    variants = list(dict.fromkeys(entry.variant for entry in manifest.runs))
    runs: dict[tuple[str, str], list[SeedRun]] = {}
    for entry in sorted(manifest.runs, key=lambda entry: entry.seed):
        runs.setdefault((entry.env, entry.variant), []).append(read_run(path, entry))
    groups = [Group(e, v, runs[e, v]) for e in envs for v in variants if (e, v) in runs]
    return Results(
        manifest.name, manifest.description, groups, variants, manifest.design, manifest.searches
    )


def check_finished(folder: RunFolder) -> None:
    """Raise unless a report can read this as a finished run."""
    with reading(folder.result_file):
        Result(**read_json(folder.result_file))
    _read_logs(folder.path, folder.record(), finished=True)


def read_scored(path: Path) -> Scored:
    with reading(path):
        return Scored(**read_json(path))


def _manifest_of(path: Path) -> Manifest:
    """A lone run is a study of one."""
    if (path / MANIFEST).is_file():
        return Manifest.read(path)
    if not RunFolder(path).record_file.is_file():
        reason = f"it has no run.json or {MANIFEST}" if path.exists() else "there is no such folder"
        raise UsageError(f"{path} is not a run or a study: {reason}.")
    record = RunFolder(path).record()
    settings = record.settings
    entry = Entry(env=record.env_name, variant=settings.algo, seed=settings.seed, folder=".")
    return Manifest(name=f"{settings.algo} on {record.env_name}", runs=[entry])


def read_run(study: Path, entry: Entry) -> SeedRun:
    folder = RunFolder(study / entry.folder)
    failure = entry.error is not None
    if not folder.record_file.exists():
        return SeedRun(entry, "failed" if failure else "not started", entry.error or "")
    try:
        # The result comes first: once it exists, the logs are whole.
        record, result = folder.record(), _read_result(folder)
        logs = _read_logs(folder.path, record, finished=result is not None)
    except UsageError as error:
        return SeedRun(entry, "failed" if failure else "damaged", entry.error or str(error))
    sweep, faults = _read_sweep(folder.path, entry)
    status: Status = "finished" if result else "unfinished"
    if failure or faults:
        status = "failed" if failure else "damaged"
    return SeedRun(entry, status, entry.error or " ".join(faults), record, result, logs, sweep)


def _read_result(folder: RunFolder) -> Result | None:
    content = folder.result()
    with reading(folder.result_file):
        return None if content is None else Result(**content)


def _read_logs(folder: Path, record: Record, finished: bool) -> dict[str, pd.DataFrame]:
    logs = {}
    for name in ("evaluations", "training", "timing"):
        path = folder / f"{name}.csv"
        if not finished and not path.exists():
            continue
        with reading(path):
            content = path.read_bytes()
            whole_lines = content[: content.rfind(b"\n") + 1]
            if finished and whole_lines != content:
                raise ValueError("its last line is cut short")
            if not finished and not whole_lines:
                continue
            log = _parse_log(whole_lines, columns_of(name, record.figures, record.spaces.tracked))
        if name == "evaluations" and not finished:
            episodes = log.groupby("step")["step"].transform("size")
            log = log[episodes >= record.settings.eval_episodes]
        if not log.empty:
            logs[name] = log
    return logs


def _parse_log(content: bytes, columns: list[str]) -> pd.DataFrame:
    """An infinite figure counts as missing."""
    values = pd.read_csv(io.BytesIO(content), dtype=float)[columns].to_numpy()
    log = pd.DataFrame(np.where(np.isfinite(values), values, np.nan), columns=columns)
    if log["step"].hasnans:
        raise ValueError("a row has no step")
    return log


def _read_sweep(folder: Path, entry: Entry) -> tuple[dict[tuple[str, float], Scored], list[str]]:
    """The levels scored so far, and what is wrong with the files that can't be read."""
    sweep: dict[tuple[str, float], Scored] = {}
    faults = []
    for disturbance in entry.robustness:
        if (path := folder / disturbance.file).exists():
            try:
                sweep[disturbance.kind, disturbance.level] = read_scored(path)
            except UsageError as error:
                faults.append(str(error))
    return sweep, faults

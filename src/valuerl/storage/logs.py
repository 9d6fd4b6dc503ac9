"""A run's CSV logs. Only timing.csv depends on the clock, so the others repeat bit for bit."""

import csv
import io
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from valuerl.storage.files import Damaged, writing

_EPISODE = "episode return clipped_return length capped q_bias q_bias_steps q_bias_visited"
COLUMNS = {
    "training": "step scheduled_step updates episodes return clipped_return loss mean_q entropy "
    "greedy_share alpha",
    "episodes": "step return clipped_return length greedy_share",
    "evaluations": f"step scheduled_step member {_EPISODE}",
    "final": _EPISODE,
    "timing": "step seconds",
}


def tracked_columns(keys: Iterable[str]) -> list[str]:
    return [f"info.{key}" for key in keys]


def columns_of(log: str, figures: Sequence[str], tracked: Sequence[str]) -> list[str]:
    own = figures if log == "training" else ()
    return [*COLUMNS[log].split(), *own, *tracked_columns(() if log == "timing" else tracked)]


def log_files(folder: Path) -> dict[str, Path]:
    return {name: folder / f"{name}.csv" for name in COLUMNS}


def has_rows(folder: Path, name: str) -> bool:
    path = log_files(folder)[name]
    return path.exists() and bool(path.read_bytes().partition(b"\n")[2])


def logged_returns(folder: Path, log: str = "evaluations") -> dict[int, list[float]]:
    """By their step."""
    with log_files(folder)[log].open(encoding="utf-8") as file:
        by_step = groupby(csv.DictReader(file), itemgetter("step"))
        return {int(step): [float(row["return"]) for row in rows] for step, rows in by_step}


class Logs:
    """The logs from the sizes that a checkpoint recorded. Flushing cuts off what lies beyond."""

    def __init__(
        self,
        folder: Path,
        sizes: Mapping[str, int],
        figures: Sequence[str] = (),
        tracked: Sequence[str] = (),
    ) -> None:
        self._paths = log_files(folder)
        self._waiting = {name: io.StringIO() for name in COLUMNS}
        self._sizes = {name: sizes.get(name, 0) for name in COLUMNS}
        for name, path in self._paths.items():
            if self._sizes[name] > (path.stat().st_size if path.exists() else 0):
                message = f"{path} is damaged: it is shorter than at the last checkpoint."
                raise Damaged(message).at(path)
            if not self._sizes[name]:
                self.add(name, [columns_of(name, figures, tracked)])

    def add(self, name: str, rows: Iterable[Sequence[Any]]) -> None:
        csv.writer(self._waiting[name], lineterminator="\n").writerows(map(_cells, rows))

    def flush(self, *, durable: bool = False) -> None:
        """If the disk refuses, the rows keep waiting, and the next try leaves no gap or repeat."""
        for name, path in self._paths.items():
            text = self._waiting[name].getvalue().encode()
            if text or durable:
                with writing(path), path.open("ab") as file:
                    file.truncate(self._sizes[name])
                    file.write(text)
                    file.flush()
                    if durable:
                        os.fsync(file.fileno())
                self._waiting[name] = io.StringIO()
                self._sizes[name] += len(text)

    def sizes(self) -> dict[str, int]:
        """Make all rows so far durable, and return where each log ends."""
        self.flush(durable=True)
        return dict(self._sizes)


def _cells(row: Sequence[Any]) -> list[Any]:
    """A missing figure is an empty cell."""
    return [("" if math.isnan(x) else f"{x:.10g}") if isinstance(x, float) else x for x in row]

"""Checkpoints: one state file, and the replay's rows in segments that are written once each.

Replacing the state file is the commit. Segments are deleted only after the state that needed them.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from valuerl.networks.pytree import from_named, to_named
from valuerl.replay.ring import Rows
from valuerl.replay.samplers import Prioritized
from valuerl.runtime import has_accelerator
from valuerl.storage.files import clear_drafts, read_arrays, reading, write_arrays, writing
from valuerl.storage.folder import STATE
from valuerl.training.run_replay import RunReplay

SEGMENT_BYTES = 16 * 2**20  # Saving and restoring hold about one segment beside the replay.
GPU_WRITERS = 8  # Or this many, where a GPU and every run on it wait for the disk.
SEGMENT_FILES = f"replay-{'[0-9]' * 10}-{'[0-9]' * 10}.safetensors"
Arrays = dict[str, np.ndarray]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.state_file = folder / STATE
        self._segments: list[list[int]] = []  # The first time of each, and one past its last.

    def save(self, arrays: Arrays, facts: dict[str, Any], replay: RunReplay | None) -> None:
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        segments = self._save_rows(replay) if replay else []
        priorities = _priorities(replay) if replay else {}
        self._commit(arrays | priorities, facts | {"segments": segments})

    def restore(self, empty: RunReplay, piece: int) -> tuple[Arrays, dict[str, Any], bool]:
        """What `save` was given, and whether that filled the replay, `piece` times in each call."""
        arrays, facts = read_arrays(self.state_file)
        with reading(self.state_file):
            self._segments = facts["segments"]
        if self._segments:
            self._fill(empty, piece, arrays)
        return arrays, facts, bool(self._segments)

    def facts(self) -> dict[str, Any]:
        return read_arrays(self.state_file)[1]

    def steps(self) -> int:
        with reading(self.state_file):
            return self.facts()["clock"]["steps"]

    def amend(self, more: Arrays | None = None, **changes: Any) -> None:
        """Change some of the stored arrays and facts, and nothing else."""
        arrays, facts = read_arrays(self.state_file)
        self._commit(arrays | (more or {}), facts | changes)

    def drop_replay(self) -> None:
        self.amend(segments=[])

    def _commit(self, arrays: Arrays, facts: dict[str, Any]) -> None:
        write_arrays(self.state_file, arrays, facts)
        self._segments = facts["segments"]
        needed = {self._segment_file(*segment) for segment in self._segments}
        with writing(self._folder):
            for path in {*self._folder.glob(SEGMENT_FILES)} - needed:
                path.unlink()
            clear_drafts(self._folder)

    def _segment_file(self, start: int, stop: int) -> Path:
        return self._folder / f"replay-{start:010d}-{stop:010d}.safetensors"

    def _save_rows(self, replay: RunReplay) -> list[list[int]]:
        held, ring = replay.held_times, replay.ring
        segments = [segment for segment in self._segments if segment[1] > held.start]
        size = max(1, SEGMENT_BYTES * ring.length // ring.nbytes)
        starts = range(segments[-1][1] if segments else held.start, held.stop, size)

        def write(start: int) -> list[int]:
            stop = min(start + size, held.stop)
            rows = replay.rows(range(start, stop), size)
            write_arrays(self._segment_file(start, stop), to_named(rows), {})
            return [start, stop]

        with ThreadPoolExecutor(GPU_WRITERS) as threads:
            each: Any = threads.map if has_accelerator() else map
            return [*segments, *each(write, starts)]

    def _fill(self, replay: RunReplay, piece: int, arrays: Arrays) -> None:
        """Add the rows again, so that the files don't depend on the ring's size or layout."""
        ring, end = replay.ring, self._segments[-1][1]
        replay.begin_at(time := max(self._segments[0][0], end - ring.length))
        # Two sizes of piece serve every segment, so that `add` compiles twice at most.
        piece = min(piece, ring.length - ring.stack)
        for start, stop in self._segments:
            path = self._segment_file(start, stop)
            with reading(path):
                rows: Rows = from_named(ring.blank_rows(1), read_arrays(path)[0])
            while time < stop:
                span = slice(time - start, time - start + (piece if time + piece <= stop else 1))
                replay.add(jax.tree.map(lambda x, s=span: x[s], rows))
                time = start + span.stop
        if "priorities" in arrays:
            slots = ring.slots(np.arange(end - len(arrays["priorities"]), end))
            replay.prioritize(slots, arrays["priorities"], arrays["highest_priority"])


def _priorities(replay: RunReplay) -> Arrays:
    if replay.ring.sampler is not Prioritized:
        return {}
    sampler, slots = replay.sampler, replay.ring.slots(np.array(replay.held_times, int))
    priorities = np.array(sampler.levels[0]).ravel()[slots]
    return {"priorities": priorities, "highest_priority": np.array(sampler.highest)}

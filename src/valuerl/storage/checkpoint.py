"""Checkpoints: one state file, and the replay's rows in segments that are written once each.

Replacing the state file is the commit. Segments are deleted only after the state that needed them.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np

from valuerl.networks.pytree import from_named, to_named
from valuerl.replay.ring import Replay, Rows
from valuerl.replay.samplers import Prioritized
from valuerl.runtime import has_accelerator
from valuerl.storage.files import clear_drafts, read_arrays, reading, write_arrays, writing
from valuerl.training.tally import Totals
from valuerl.training.trainer import Clock, Trainer

SEGMENT_BYTES = 16 * 2**20  # Saving and restoring hold about one segment beside the replay.
SEGMENT_FILES = f"replay-{'[0-9]' * 10}-{'[0-9]' * 10}.safetensors"
Arrays = dict[str, np.ndarray]


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.state_file = folder / "state.safetensors"
        self._segments: list[list[int]] = []  # The first time of each, and one past its last.

    def save(
        self,
        trainer: Trainer,
        episodes: Arrays,
        arrays: Arrays,
        facts: dict[str, Any],
        replay: bool,
    ) -> None:
        """Save the trainer, its collector's snapshot if any, and the caller's arrays and facts."""
        trainer.settle()
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        segments = self._save_rows(trainer) if replay else []
        arrays = {
            **arrays,
            **to_named(trainer.state, "agent."),
            **to_named(trainer.older_model, "older_model."),
            **{f"envs.{name}": x for name, x in episodes.items()},
            **(_priorities(trainer) if replay else {}),
            "running": trainer.running,
        }
        self._commit(arrays, {**facts, "clock": asdict(trainer.clock), "segments": segments})

    def restore(self, trainer: Trainer) -> tuple[Arrays, dict[str, Any], list[str]]:
        """Returns what `save` was given, and a sentence for whatever could not be restored."""
        arrays, facts = read_arrays(self.state_file)
        notes = []
        with reading(self.state_file):
            clock = Clock(**facts["clock"] | {"totals": Totals(**facts["clock"]["totals"])})
            trainer.clock, trainer.running = clock, arrays["running"].copy()
            trainer.state = jax.device_put(from_named(trainer.state, arrays, "agent."))
            older_model = from_named(trainer.older_model, arrays, "older_model.")
            trainer.older_model = jax.device_put(older_model)
            self._segments = facts["segments"]
        if self._segments:
            self._restore_rows(trainer, arrays)
            envs = {n.removeprefix("envs."): x for n, x in arrays.items() if n.startswith("envs.")}
            if not envs:
                trainer.collector.restart(clock.rounds)
                notes.append(
                    "An error cut the episodes under way. They count as truncated, and new ones "
                    "begin."
                )
            elif cut := trainer.collector.restore(envs, clock.rounds):
                notes.append(
                    f"{cut} episodes could not be repeated from their seed. They count as "
                    "truncated, and new ones begin."
                )
        else:
            trainer.collector.restart(clock.rounds)
            refill = max(trainer.agent.settings.warmup_steps, trainer.agent.settings.batch_size)
            clock.refill_until = clock.steps + refill
            notes.append(
                f"The replay was dropped. New episodes begin, and refill it for {refill:,} steps "
                "before learning goes on."
            )
        return arrays, facts, notes

    def steps(self) -> int:
        with reading(self.state_file):
            return read_arrays(self.state_file)[1]["clock"]["steps"]

    def amend(self, **changes: Any) -> None:
        """Change some of the stored facts, and nothing else."""
        arrays, facts = read_arrays(self.state_file)
        self._commit(arrays, facts | changes)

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

    def _save_rows(self, trainer: Trainer) -> list[list[int]]:
        ring, held = trainer.ring, _held_times(trainer)
        segments = [segment for segment in self._segments if segment[1] > held.start]
        size = max(1, SEGMENT_BYTES * ring.length // ring.nbytes)
        for start in range(segments[-1][1] if segments else held.start, held.stop, size):
            stop = min(start + size, held.stop)
            slots = ring.slots(np.arange(start, stop))
            rows = jax.tree.map(lambda x, slots=slots: _on_host(x)[slots], trainer.replay.rows)
            write_arrays(self._segment_file(start, stop), to_named(rows), {})
            segments.append([start, stop])
        return segments

    def _restore_rows(self, trainer: Trainer, arrays: Arrays) -> None:
        """Add the rows again, so that the files don't depend on the ring's size or layout."""
        ring, end = trainer.ring, self._segments[-1][1]
        time = max(self._segments[0][0], end - ring.length)
        trainer.replay = trainer.replay._replace(time=np.int32(time))
        add = jax.jit(ring.add, donate_argnums=0)
        # Two sizes of piece serve every segment, so that `add` compiles twice at most.
        piece = min(trainer.agent.settings.round_length, ring.length - ring.stack)
        for start, stop in self._segments:
            path = self._segment_file(start, stop)
            with reading(path):
                rows: Rows = from_named(ring.blank_rows(1), read_arrays(path)[0])
            while time < stop:
                span = slice(time - start, time - start + (piece if time + piece <= stop else 1))
                trainer.replay = add(trainer.replay, jax.tree.map(lambda x, s=span: x[s], rows))
                time = start + span.stop
        if "priorities" in arrays:
            slots = ring.slots(np.arange(end - len(arrays["priorities"]), end))
            trainer.replay = jax.jit(_with_priorities, donate_argnums=0)(
                trainer.replay, slots, arrays["priorities"], arrays["highest_priority"]
            )


def _on_host(array: Any) -> Any:
    """On a CPU a view, with no copy. On a GPU the array itself, which is indexed there."""
    return array if has_accelerator() else np.from_dlpack(array)


def _held_times(trainer: Trainer) -> range:
    time = int(trainer.replay.time)
    return range(max(0, time - trainer.ring.length), time)


def _priorities(trainer: Trainer) -> Arrays:
    sampler = trainer.replay.sampler
    if not isinstance(sampler, Prioritized):
        return {}
    slots = trainer.ring.slots(np.array(_held_times(trainer), int))
    priorities = np.array(sampler.levels[0]).ravel()[slots]
    return {"priorities": priorities, "highest_priority": np.array(sampler.highest)}


def _with_priorities(replay: Replay, slots: Any, priorities: Any, highest: Any) -> Replay:
    sampler: Any = replay.sampler.reprioritized(slots.ravel(), priorities.ravel())
    return replay._replace(sampler=sampler._replace(highest=highest))

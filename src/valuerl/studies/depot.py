"""What a study keeps on a Ray cluster: an actor that outlives the driver, and the tasks it owns.

Runs leave their checkpoints and results at the depot, until the driver has them on its disk.
"""

import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import cloudpickle
import ray

from valuerl.interrupts import supervised
from valuerl.runs.progress import Display
from valuerl.storage.folder import RunFolder
from valuerl.studies.parcels import Files, Packer, Parcel, stamp, unpack

SECONDS_BETWEEN_PARCELS = 1.0


class Depot:
    def __init__(self) -> None:
        # A process for each group of runs: its modules and its memory go with it.
        self._task = ray.remote(max_retries=0, max_calls=1)(_work)
        self._running: dict[str, Any] = {}
        self._parcels: dict[str, Parcel] = {}
        self._handed: dict[str, Parcel] = {}  # Collected, and perhaps not yet on a disk.
        self._training: set[str] = set()
        self._stopping: set[str] = set()

    def start(
        self, needs: dict[str, Any], jobs: bytes, begun: dict[str, Files], code: Files
    ) -> None:
        """`begun` has each run's files, by its name."""
        if self.held().isdisjoint(begun):
            depot = ray.get_runtime_context().current_actor
            task = self._task.options(**needs).remote(depot, jobs, begun, code)
            self._running |= dict.fromkeys(begun, task)

    def held(self) -> set[str]:
        return {*self._running, *self._parcels, *self._handed}

    def deposit(self, name: str, parcel: Parcel) -> bool:
        """Returns whether the run is to go on."""
        if name not in self._running:
            return False
        self._training.add(name)
        _add(self._parcels, name, parcel)
        return name not in self._stopping

    def collect(self) -> dict[str, Parcel]:
        """All that came since the last `confirm`."""
        tasks = [*{*self._running.values()}]
        for task in ray.wait(tasks, num_returns=len(tasks), timeout=0)[0] if tasks else ():
            self._end(task)
        for name in [*self._parcels]:
            _add(self._handed, name, self._parcels.pop(name))
        return self._handed

    def confirm(self) -> None:
        self._handed = {}

    def stop(self) -> None:
        """Runs that are training save first."""
        self._stopping |= self._running.keys()
        for task in {*self._running.values()} - {self._running[name] for name in self._training}:
            ray.cancel(task, force=True)

    def _end(self, task: Any) -> None:
        names = [name for name, own in self._running.items() if own == task]
        try:
            parcels = ray.get(task)
        except ray.exceptions.RayError as error:
            lost = Parcel(ended=True, failure=f"Ray could not run it: {error}", lost=True)
            parcels = dict.fromkeys(names, lost)
        for name in names:
            del self._running[name]
            _add(self._parcels, name, parcels[name])
            self._training.discard(name)
            self._stopping.discard(name)


def _add(parcels: dict[str, Parcel], name: str, parcel: Parcel) -> None:
    parcels[name] = parcels.get(name, Parcel()).then(parcel)


class _Courier(Display):
    """A run calls it between rounds, when its folder is whole."""

    def __init__(self, depot: Any, packer: Packer, folder: Path) -> None:
        self._depot, self._packer, self._run = depot, packer, RunFolder(folder)
        self._next_at = 0.0
        self._checkpoint: object = None

    def update(self, steps: int, total: int, status: str) -> None:
        if time.monotonic() < self._next_at:
            return
        state = self._run.state_file
        before, self._checkpoint = self._checkpoint, stamp(state) if state.exists() else None
        parcel = Parcel({} if self._checkpoint == before else self._packer.changes(), steps)
        # With `ray.get`, Ray would give this task's core to another while it waits.
        if self._depot.deposit.remote(self._run.path.name, parcel).future().result():
            self._next_at = time.monotonic() + SECONDS_BETWEEN_PARCELS
        else:
            self._next_at = float("inf")
            signal.raise_signal(signal.SIGTERM)  # The run then saves, where it safely can.


def _work(depot: Any, jobs: bytes, begun: dict[str, Files], code: Files) -> dict[str, Parcel]:
    from valuerl.studies.work import work_together  # The depot itself is spared JAX.

    # Each run's courier may raise the signal to stop, and a second one must not abort the saving.
    with tempfile.TemporaryDirectory() as scratch, supervised():
        unpack(code, Path(scratch, "code"))
        sys.path.insert(0, str(Path(scratch, "code")))
        packers = {name: Packer(Path(scratch, name)) for name in begun}
        for name, files in begun.items():
            unpack(files, Path(scratch, name))
            packers[name].changes()

        def courier(folder: Path) -> _Courier:
            return _Courier(depot, packers[folder.name], folder)

        try:
            failures, lost = work_together(cloudpickle.loads(jobs), Path(scratch), courier), False
        except KeyboardInterrupt:
            failures, lost = ["It was stopped."] * len(begun), True
        return {
            name: Parcel(packers[name].changes(), ended=True, failure=failure, lost=lost)
            for name, failure in zip(begun, failures, strict=True)
        }

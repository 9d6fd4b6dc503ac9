"""What a study keeps on a Ray cluster: an actor that outlives the driver, and the tasks it owns.

Runs leave their checkpoints and results at the depot, until the driver has them on its disk.
"""

import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import ray

from valuerl.runs.progress import Display
from valuerl.storage.folder import RunFolder
from valuerl.studies.parcels import Files, Packer, Parcel, stamp, unpack

SECONDS_BETWEEN_PARCELS = 1.0


class Depot:
    def __init__(self) -> None:
        # A process for each run: its modules and its memory go with it.
        self._task = ray.remote(max_retries=0, max_calls=1)(_work)
        self._running: dict[str, Any] = {}
        self._parcels: dict[str, Parcel] = {}
        self._handed: dict[str, Parcel] = {}  # Collected, and perhaps not yet on a disk.
        self._training: set[str] = set()
        self._stopping: set[str] = set()

    def start(
        self, name: str, needs: dict[str, Any], job: bytes, begun: Files, code: Files
    ) -> None:
        if name not in self.held():
            depot = ray.get_runtime_context().current_actor
            self._running[name] = self._task.options(**needs).remote(depot, name, job, begun, code)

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
        names = {reference: name for name, reference in self._running.items()}
        for reference in ray.wait([*names], num_returns=len(names), timeout=0)[0] if names else ():
            self._end(names[reference])
        for name in [*self._parcels]:
            _add(self._handed, name, self._parcels.pop(name))
        return self._handed

    def confirm(self) -> None:
        self._handed = {}

    def stop(self) -> None:
        """Runs that are training save first."""
        self._stopping |= self._running.keys()
        for name in self._running.keys() - self._training:
            ray.cancel(self._running[name], force=True)

    def _end(self, name: str) -> None:
        try:
            parcel = ray.get(self._running.pop(name))
        except ray.exceptions.RayError as error:
            parcel = Parcel(ended=True, failure=f"Ray could not run it: {error}", lost=True)
        _add(self._parcels, name, parcel)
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


def _work(depot: Any, name: str, job: bytes, begun: Files, code: Files) -> Parcel:
    from valuerl.studies.work import work_together  # The depot itself is spared JAX.

    with tempfile.TemporaryDirectory() as scratch:
        unpack(code, Path(scratch, "code"))
        sys.path.insert(0, str(Path(scratch, "code")))
        unpack(begun, Path(scratch, name))
        (packer := Packer(Path(scratch, name))).changes()
        courier = partial(_Courier, depot, packer)
        try:
            (failure,) = work_together([cloudpickle.loads(job)], Path(scratch), courier)
        except KeyboardInterrupt:
            return Parcel(packer.changes(), ended=True, failure="It was stopped.", lost=True)
        return Parcel(packer.changes(), ended=True, failure=failure)

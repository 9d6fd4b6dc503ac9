"""Jobs on a Ray cluster, as the driver sees them. They travel as bytes, so no disk is shared."""

import os
import secrets
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle

from valuerl.errors import RunError, UsageError
from valuerl.imports import import_extra
from valuerl.interrupts import Aborted, Interrupted
from valuerl.storage.files import read_json, write_json
from valuerl.studies.jobs import Job
from valuerl.studies.local import ONE_THREAD, Outcome
from valuerl.studies.parcels import Files, Packer, Parcel, unpack
from valuerl.studies.work import ProgressFile

RETRIES = 3
POLL_SECONDS = 0.5
DEPOT_FILE = ".depot.json"  # Among the runs. It names the study's depot, while it has one.
# Without the last, a task that asked for no GPU sees them all, and JAX takes memory on each.
VARIABLES = ONE_THREAD | {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
_FORGOTTEN = Parcel(ended=True, failure="Ray lost it, with the study's depot.", lost=True)


def run_on_ray(
    jobs: list[Job],
    runs: Path,
    workers: int | None,
    tick: Callable[[list[Job]], None],
    address: str,
) -> Generator[Outcome, None, None]:
    """Like `run_locally`. A run whose worker or node is lost goes on from its last checkpoint."""
    with _connected(address) as ray, _depot_for(ray, runs) as depot:
        waiting, taken, losses = deque[Job](), 0, Counter[str]()
        running: dict[str, Job] = {}
        while taken < len(jobs) or waiting or running:
            waiting += jobs[taken:]
            taken, held = len(jobs), ray.get(depot.held.remote())
            news = dict.fromkeys(running.keys() - held, _FORGOTTEN)
            while waiting and len(running) < (workers or len(jobs)):
                job = waiting.popleft()
                running[job.name] = job
                if job.name not in held:
                    _start(ray, depot, job, runs)
            time.sleep(POLL_SECONDS)
            news |= _fetch(ray, depot, runs)
            tick(list(running.values()))
            for name in [name for name in running if name in news and news[name].ended]:
                losses[name] += news[name].lost
                if news[name].lost and losses[name] <= RETRIES:
                    waiting.appendleft(running.pop(name))
                else:
                    yield running.pop(name), news[name].failure


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray: Any = import_extra("ray", "ray")
    ours, on_sigterm = not ray.is_initialized(), signal.getsignal(signal.SIGTERM)
    try:
        if ours:
            ray.init(address=address, logging_level="ERROR", log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UsageError(f"Can't reach a Ray cluster at {address}: {error}") from None
    if signal.getsignal(signal.SIGTERM) != on_sigterm:  # Ray's would exit before the runs save.
        signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield ray
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise RunError(f"The Ray cluster failed: {error}\nRun the study again to go on.") from None
    finally:
        if ours:
            ray.shutdown()


@contextmanager
def _depot_for(ray: Any, runs: Path) -> Iterator[Any]:
    """The one that an earlier driver left, or a new one. After an error it stays, for the next."""
    from valuerl.studies.depot import Depot

    if not (file := runs / DEPOT_FILE).exists():
        write_json(file, {"name": secrets.token_hex(8)})
    lasting = {"namespace": "valuerl", "lifetime": "detached", "get_if_exists": True}
    actor = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(Depot)
    depot = actor.options(name=read_json(file)["name"], **lasting).remote()

    def close() -> None:
        file.unlink()
        ray.kill(depot)  # And with it every task that it owns.

    try:
        yield depot
    except Interrupted as interrupt:
        with suppress(Aborted):
            if not isinstance(interrupt, Aborted):
                _let_runs_save(ray, depot, runs)
        close()
        raise
    close()


def _let_runs_save(ray: Any, depot: Any, runs: Path) -> None:
    ray.get(depot.stop.remote())
    while ray.get(depot.held.remote()):
        time.sleep(POLL_SECONDS)
        _fetch(ray, depot, runs)


def _start(ray: Any, depot: Any, job: Job, runs: Path) -> None:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    needs = _needs(job, nodes) | {"runtime_env": {"env_vars": VARIABLES}}
    begun = Packer(runs / job.name).changes()
    ray.get(depot.start.remote(job.name, needs, cloudpickle.dumps(job), begun, _user_code(job)))


def _fetch(ray: Any, depot: Any, runs: Path) -> dict[str, Parcel]:
    """The depot forgets nothing until it is on this disk."""
    parcels: dict[str, Parcel] = ray.get(depot.collect.remote())
    for name, parcel in parcels.items():
        unpack(parcel.files, runs / name)
        if parcel.ended:
            ProgressFile(runs / name).close()
        else:
            ProgressFile(runs / name).update(parcel.steps, 0, "")
    ray.get(depot.confirm.remote())
    return parcels


def _needs(job: Job, nodes: list[dict[str, float]]) -> dict[str, Any]:
    """Never more memory than the largest node has: such a task would wait for ever."""
    gpus = job.wants_gpu and any(node.get("GPU") for node in nodes)
    most = max((node.get("memory", 0) for node in nodes if node.get("CPU")), default=job.memory)
    return {"num_cpus": 1, "num_gpus": int(gpus), "memory": int(min(job.memory, most))}


def _user_code(job: Job) -> Files:
    """The Python files that the driver has imported from beside the job's own modules."""
    code = {}
    installed = (Path(sys.prefix), Path(sys.base_prefix))
    files = {
        name: Path(file)
        for name, module in list(sys.modules.items())
        if (file := getattr(module, "__dict__", {}).get("__file__")) and file.endswith(".py")
    }

    def root(name: str) -> Path:
        return files[name].parents[name.count(".") + (files[name].name == "__init__.py")]

    roots = {root(name) for name in job.modules if name in files}
    roots = {path for path in roots if not any(map(path.is_relative_to, installed))}
    for name, file in files.items():
        if len(file.parents) > name.count(".") + 1 and root(name) in roots:
            code[file.relative_to(root(name)).as_posix()] = file.read_bytes()
    return code

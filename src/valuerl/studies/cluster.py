"""Jobs on a Ray cluster, as the driver sees them. They travel as bytes, so no disk is shared."""

import os
import secrets
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import cloudpickle

from valuerl.errors import RunError, UsageError
from valuerl.imports import import_extra
from valuerl.interrupts import Aborted, Interrupted
from valuerl.runs.device import find_gpus
from valuerl.storage.files import read_json, write_json
from valuerl.studies.jobs import Job
from valuerl.studies.local import ONE_THREAD, Outcome
from valuerl.studies.parcels import Files, Packer, Parcel, unpack
from valuerl.studies.sharing import Group, Machine, divided, overfilled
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
        waiting, taken, losses = deque[Group](), 0, Counter[str]()
        running: list[Group] = []
        ended: dict[str, Parcel] = {}
        node = smallest_gpu_node(ray) if any(job.cohort for job in jobs) else Machine(0, {})
        while taken < len(jobs) or waiting or running:
            waiting += node.groups(jobs[taken:])
            taken, held = len(jobs), ray.get(depot.held.remote())
            gone = {job.name for group in running for job in group} - held - ended.keys()
            ended |= dict.fromkeys(gone, _FORGOTTEN)
            while waiting and len(running) < (workers or len(jobs)):
                running.append(group := waiting.popleft())
                for job in group:
                    ended.pop(job.name, None)
                if new := [job for job in group if job.name not in held]:
                    _start(ray, depot, new, runs, node)
            time.sleep(POLL_SECONDS)
            ended |= {name: x for name, x in _fetch(ray, depot, runs).items() if x.ended}
            tick([job for group in running for job in group])
            for group in [x for x in running if all(job.name in ended for job in x)]:
                running.remove(group)
                parcels = [ended.pop(job.name) for job in group]
                again = _to_try_again(group, parcels, losses)
                waiting.extendleft(again)
                pairs = zip(group, parcels, strict=True)
                yield from ((job, x.failure) for job, x in pairs if job not in chain(*again))


def _to_try_again(group: Group, parcels: list[Parcel], losses: Counter[str]) -> list[Group]:
    """A group that is lost again goes on in halves, until the run that crashes is alone."""
    lost = [job for job, parcel in zip(group, parcels, strict=True) if parcel.lost]
    losses.update(job.name for job in lost)
    most = max((losses[job.name] for job in lost), default=0)
    if len(group) == 1:
        return [group] if 0 < most <= RETRIES else []
    too_many = overfilled(group, [parcel.failure for parcel in parcels])
    return divided(lost, 1 if most == 1 else 2) + divided(too_many, 2)


def smallest_gpu_node(ray: Any) -> Machine:
    """Ray picks each task's GPU, so a group must fit them all. It doesn't know their memory."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    # It asks for no GPU and sees them all, so that it doesn't wait for a run that has one.
    seeing = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
    probe = ray.remote(num_cpus=0, max_calls=1, runtime_env=seeing)(find_gpus)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    found = ray.get([probe.options(scheduling_strategy=place).remote() for place in places])
    least = min((memory for gpus in found for memory in gpus.values()), default=0)
    count = int(sum(node["Resources"]["GPU"] for node in nodes)) if least else 0
    memory = min((node["Resources"].get("memory", 0) for node in nodes), default=0)
    return Machine(int(memory), dict.fromkeys(map(str, range(count)), least))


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


def _start(ray: Any, depot: Any, group: Group, runs: Path, node: Machine) -> None:
    nodes = [x["Resources"] for x in ray.nodes() if x["Alive"]]
    needs = _needs(group, nodes, node) | {"runtime_env": {"env_vars": VARIABLES}}
    begun = {job.name: Packer(runs / job.name).changes() for job in group}
    ray.get(depot.start.remote(needs, cloudpickle.dumps(group), begun, _user_code(group[0])))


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


def _needs(group: Group, nodes: list[dict[str, float]], machine: Machine) -> dict[str, Any]:
    """Never more than a node has: such a task would wait for ever."""
    with_gpus = [node for node in nodes if node.get("GPU")]
    on_gpu = bool(with_gpus) and (len(group) > 1 or group[0].wants_gpu)
    memory = machine.host_bytes(group)
    # A GPU waits for the simulators, so it gets its share of its node's cores.
    cores = min(node.get("CPU", 0) // node["GPU"] for node in with_gpus) if on_gpu else 1
    fitting = with_gpus if on_gpu else [node for node in nodes if node.get("CPU")]
    most = max((node.get("memory", 0) for node in fitting), default=memory)
    return {"num_cpus": max(1, cores), "num_gpus": int(on_gpu), "memory": int(min(memory, most))}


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

"""Jobs on a Ray cluster. Runs travel back to the driver as bytes, so no disk is shared."""

import os
import sys
import tempfile
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from valuerl.errors import UsageError
from valuerl.imports import import_extra
from valuerl.storage.files import replacing_folder
from valuerl.studies.jobs import Job
from valuerl.studies.local import ONE_THREAD, Outcome
from valuerl.studies.work import work_together

RETRIES = 3
# Without the last, a task that asked for no GPU sees them all, and JAX takes memory on each.
VARIABLES = ONE_THREAD | {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
Files = dict[str, bytes]


def run_on_ray(
    jobs: list[Job],
    runs: Path,
    workers: int | None,
    tick: Callable[[list[Job]], None],
    address: str,
) -> Generator[Outcome, None, None]:
    """Like `run_locally`. Ray starts a run again elsewhere if its worker or node is lost."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray: Any = import_extra("ray", "ray")
    ours = not ray.is_initialized()
    try:
        if ours:
            ray.init(address=address, logging_level="ERROR", log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UsageError(f"Can't reach a Ray cluster at {address}: {error}") from None
    # A process for each run: its modules and its memory go with it.
    task = ray.remote(max_retries=RETRIES, max_calls=1)(_work_remotely)
    waiting = jobs[::-1]
    running: dict[Any, Job] = {}
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        while waiting or running:
            while waiting and len(running) < (workers or len(jobs)):
                job = waiting.pop()
                needs = task.options(**_needs(job, nodes), runtime_env={"env_vars": VARIABLES})
                running[needs.remote(job, _pack(runs / job.name), _user_code(job))] = job
            done, _ = ray.wait(list(running), timeout=0.5)
            tick(list(running.values()))
            for reference in done:
                job = running.pop(reference)
                try:
                    failure, files = ray.get(reference)
                except ray.exceptions.RayError as error:
                    yield job, f"Ray could not run it: {error}"
                else:
                    with replacing_folder(runs / job.name) as partial:
                        _unpack(partial, files)
                    yield job, failure
    finally:
        for reference in running:
            ray.cancel(reference, force=True)
        if ours:
            ray.shutdown()


def _needs(job: Job, nodes: list[dict[str, float]]) -> dict[str, Any]:
    """Never more memory than the largest node has: such a task would wait for ever."""
    gpus = job.wants_gpu and any(node.get("GPU") for node in nodes)
    most = max((node.get("memory", 0) for node in nodes if node.get("CPU")), default=job.memory)
    return {"num_cpus": 1, "num_gpus": int(gpus), "memory": int(min(job.memory, most))}


def _work_remotely(job: Job, begun: Files, code: Files) -> tuple[str | None, Files]:
    with tempfile.TemporaryDirectory() as scratch:
        _unpack(Path(scratch, "code"), code)
        _unpack(Path(scratch, job.name), begun)
        sys.path.insert(0, str(Path(scratch, "code")))
        return work_together([job], Path(scratch))[0], _pack(Path(scratch, job.name))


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


def _pack(folder: Path) -> Files:
    paths = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _unpack(folder: Path, files: Files) -> None:
    folder.mkdir()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

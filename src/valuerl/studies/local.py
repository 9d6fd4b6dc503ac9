"""Jobs on this machine: one pinned worker a core, as far as the memory allows."""

import os
import signal
import warnings
from collections.abc import Callable, Collection, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
from loky import BrokenProcessPool, ProcessPoolExecutor

from valuerl.envs.processes import end_after, kill_family
from valuerl.interrupts import Aborted, supervised
from valuerl.runs.device import check_memory, free_gpu_memory
from valuerl.runtime import free_memory, start_jax, usable_cores
from valuerl.studies.jobs import Job
from valuerl.studies.sharing import Group, Machine
from valuerl.studies.work import work_together

Outcome = tuple[Job, str | None]
DIED = "Its worker process died: it crashed, was stopped or ran out of memory."
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class Worker:
    """A process of its own for each, so that one that crashes takes no other job with it."""

    def __init__(self, core: int) -> None:
        self.core = core
        self._executor: ProcessPoolExecutor | None = None
        self._pids: Collection[int] = ()

    def submit(self, jobs: Group, runs: Path, cores: list[int]) -> Future[list[str | None]]:
        self._executor = self._executor or ProcessPoolExecutor(
            1, initializer=_settle_in, initargs=(os.getpid(),), env=ONE_THREAD
        )
        self._pids = self._executor._processes  # loky keeps it up to date, until a shutdown ends.
        return self._executor.submit(_work_on, cores, jobs, runs)

    def interrupt(self) -> None:
        for pid in [*self._pids]:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).terminate()  # Its run saves a checkpoint first.

    def kill(self) -> None:
        for pid in [*self._pids]:
            kill_family(pid)

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown()
        self._executor = None


def _work_on(cores: list[int], jobs: Group, runs: Path) -> list[str | None]:
    if hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            with suppress(ProcessLookupError):  # One of the last job's, which has just ended.
                os.sched_setaffinity(thread.id, cores)
    with supervised():
        return work_together(jobs, runs)


def _settle_in(driver: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Between runs. The driver says when to stop.
    end_after(driver, 0)  # A killed driver must not leave workers that hold its runs' locks.


def run_locally(
    jobs: list[Job], runs: Path, workers: int | None, tick: Callable[[list[Job]], None]
) -> Generator[Outcome, None, None]:
    """Yield each job as it ends. The caller may then append more to `jobs`.

    `tick` gets the running ones, and may raise to stop them.
    """
    # loky renews a worker whose memory has grown, as compiled programs make it do. That is welcome.
    warnings.filterwarnings("ignore", "A worker (was restarted|stopped) while", module="loky")
    cores, machine = usable_cores(), Machine(free_memory(), _gpu_memory_for(jobs), workers or 1)
    waiting: list[Group] = []
    taken = 0
    everyone = [Worker(cores[i % len(cores)]) for i in range(workers or len(cores))]
    idle = everyone[::-1]
    running: dict[Future[list[str | None]], tuple[Worker, Group]] = {}

    def busy() -> list[Group]:
        return [group for _, group in running.values()]

    def can_start(group: Group) -> bool:
        return not running or machine.holds([*busy(), group])

    try:
        while taken < len(jobs) or waiting or running:
            if new := jobs[taken:]:
                check_memory(max(job.memory for job in new), machine.memory, "this machine")
                waiting, taken = waiting + machine.groups(new), len(jobs)
            while idle and (group := next(filter(can_start, waiting), None)):
                worker = idle.pop()
                waiting.remove(group)
                # A GPU waits for the simulator, which then needs every core.
                allowed = cores if machine.uses_gpu(group) else [worker.core]
                running[worker.submit(group, runs, allowed)] = worker, group
            done, _ = wait(running, 0.25, FIRST_COMPLETED)
            tick([job for group in busy() for job in group])
            for future in done:
                worker, group = running.pop(future)
                idle.append(worker)
                if isinstance(future.exception(), BrokenProcessPool | KeyboardInterrupt):
                    worker.close()
                    yield from ((job, DIED) for job in group)
                else:
                    yield from zip(group, future.result(), strict=True)
    except Aborted:
        _kill(everyone)
        raise
    finally:
        for worker, _ in running.values():
            worker.interrupt()
        _close(everyone)


def _close(workers: list[Worker]) -> None:
    with ThreadPoolExecutor(len(workers)) as threads:  # Each takes a moment to exit.
        try:
            list(threads.map(Worker.close, workers))
        except Aborted:
            _kill(workers)
            raise


def _kill(workers: list[Worker]) -> None:
    for worker in workers:
        worker.kill()


def _gpu_memory_for(jobs: list[Job]) -> int:
    if not any(job.wants_gpu or job.cohort for job in jobs):
        return 0
    start_jax(wide=True)  # Left to itself, JAX would take most of the GPU for this process.
    return free_gpu_memory()

"""Jobs on this machine: one pinned worker a core, as far as the memory allows."""

import os
import signal
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from pathlib import Path

import psutil
from loky import BrokenProcessPool, ProcessPoolExecutor

from valuerl.runs.plan import check_memory
from valuerl.runtime import free_memory, usable_cores
from valuerl.studies.jobs import Job
from valuerl.studies.work import work

Outcome = tuple[Job, str | None]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class Worker:
    """A process of its own for each, so that one that crashes takes no other job with it."""

    def __init__(self, core: int) -> None:
        self._core = core
        self._executor: ProcessPoolExecutor | None = None

    def submit(self, job: Job, folder: Path) -> Future[str | None]:
        self._executor = self._executor or ProcessPoolExecutor(
            1,
            initializer=_settle_in,
            initargs=(self._core, os.getpid()),
            env=ONE_THREAD,
        )
        return self._executor.submit(work, job, folder)

    def interrupt(self) -> None:
        for pid in list(self._executor._processes or ()) if self._executor else ():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).terminate()  # Its run saves a checkpoint first.

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown()
        self._executor = None


def _settle_in(core: int, driver: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, {core})
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Between runs. The driver says when to stop.
    threading.Thread(target=_exit_after, args=(driver,), daemon=True).start()


def _exit_after(driver: int) -> None:
    """A killed driver must not leave workers that hold the locks of its runs."""
    while os.getppid() == driver:
        time.sleep(0.2)
    os._exit(1)


def run_locally(
    jobs: list[Job], runs: Path, workers: int | None, tick: Callable[[list[Job]], None]
) -> Generator[Outcome, None, None]:
    """Yield each job as it ends. `tick` gets the running ones, and may raise to stop them."""
    cores, memory = usable_cores(), free_memory()
    check_memory(max(job.memory for job in jobs), memory, "this machine")
    everyone = [Worker(cores[i % len(cores)]) for i in range(min(workers or len(cores), len(jobs)))]
    idle, waiting = everyone[::-1], jobs[::-1]
    running: dict[Future[str | None], tuple[Worker, Job]] = {}
    try:
        while waiting or running:
            while (
                idle
                and waiting
                and _fits(waiting[-1], [job for _, job in running.values()], memory)
            ):
                worker, job = idle.pop(), waiting.pop()
                running[worker.submit(job, runs / job.name)] = worker, job
            done, _ = wait(running, 0.25, FIRST_COMPLETED)
            tick([job for _, job in running.values()])
            for future in done:
                worker, job = running.pop(future)
                idle.append(worker)
                if isinstance(future.exception(), BrokenProcessPool):
                    worker.close()
                    yield (
                        job,
                        "Its worker process died: it crashed, was killed or ran out of memory.",
                    )
                else:
                    yield job, future.result()
    finally:
        for worker, _ in running.values():
            worker.interrupt()
        for worker in everyone:
            worker.close()


def _fits(job: Job, running: list[Job], memory: int) -> bool:
    return sum(each.memory for each in (job, *running)) <= 0.95 * memory

"""Jobs on this machine: one pinned worker a core, as far as the memory allows."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
from loky import BrokenProcessPool, ProcessPoolExecutor

from valuerl.runs.device import check_memory
from valuerl.runtime import free_memory, has_accelerator, usable_cores
from valuerl.studies.jobs import Job, in_cohorts
from valuerl.studies.work import work_together

Outcome = tuple[Job, str | None]
DIED = "Its worker process died: it crashed, was stopped or ran out of memory."
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class Worker:
    """A process of its own for each, so that one that crashes takes no other job with it."""

    def __init__(self, core: int) -> None:
        self._core = core
        self._executor: ProcessPoolExecutor | None = None

    def submit(self, jobs: list[Job], runs: Path) -> Future[list[str | None]]:
        self._executor = self._executor or ProcessPoolExecutor(
            1,
            initializer=_settle_in,
            initargs=(self._core, os.getpid()),
            env=ONE_THREAD,
        )
        return self._executor.submit(work_together, jobs, runs)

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
    # loky renews a worker whose memory has grown, as compiled programs make it do. That is welcome.
    warnings.filterwarnings("ignore", "A worker (was restarted|stopped) while", module="loky")
    cores, memory = usable_cores(), free_memory()
    check_memory(max(job.memory for job in jobs), memory, "this machine")
    waiting = in_cohorts(jobs, any(job.cohort for job in jobs) and has_accelerator())[::-1]
    count = min(workers or len(cores), len(waiting))
    everyone = [Worker(cores[i % len(cores)]) for i in range(count)]
    idle = everyone[::-1]
    running: dict[Future[list[str | None]], tuple[Worker, list[Job]]] = {}

    def busy() -> list[Job]:
        return [job for _, group in running.values() for job in group]

    try:
        while waiting or running:
            while idle and waiting and (not running or _fit(busy() + waiting[-1], memory)):
                worker, group = idle.pop(), waiting.pop()
                running[worker.submit(group, runs)] = worker, group
            done, _ = wait(running, 0.25, FIRST_COMPLETED)
            tick(busy())
            for future in done:
                worker, group = running.pop(future)
                idle.append(worker)
                if isinstance(future.exception(), BrokenProcessPool | KeyboardInterrupt):
                    worker.close()
                    yield from ((job, DIED) for job in group)
                else:
                    yield from zip(group, future.result(), strict=True)
    finally:
        for worker, _ in running.values():
            worker.interrupt()
        with ThreadPoolExecutor(len(everyone)) as threads:  # Each takes a moment to exit.
            list(threads.map(Worker.close, everyone))


def _fit(jobs: list[Job], memory: int) -> bool:
    return sum(job.memory for job in jobs) <= 0.95 * memory

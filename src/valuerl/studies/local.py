"""Jobs on this machine: one pinned worker a core, and one a GPU, as far as memory allows."""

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
from valuerl.runs.device import check_memory, find_gpus
from valuerl.runtime import free_memory, usable_cores
from valuerl.studies.jobs import Job
from valuerl.studies.sharing import Group, Machine, Placed, divided, overfilled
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
        self._variables: dict[str, str] = {}

    def submit(
        self, jobs: Group, runs: Path, cores: list[int], variables: dict[str, str]
    ) -> Future[list[str | None]]:
        if variables != self._variables:  # JAX reads them once.
            self.close()
        self._variables = variables
        self._executor = self._executor or ProcessPoolExecutor(
            1, initializer=_settle_in, initargs=(os.getpid(),), env=ONE_THREAD | variables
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
    cores, machine = usable_cores(), this_machine(jobs, workers)
    waiting: list[Group] = []
    taken, count = 0, workers or max(len(cores), len(machine.gpus))
    everyone = [Worker(cores[i % len(cores)]) for i in range(count)]
    idle = everyone[::-1]
    running: dict[Future[list[str | None]], tuple[Worker, Placed]] = {}

    def next_to_start() -> Placed | None:
        busy = [placed for _, placed in running.values()]
        return next(filter(None, (machine.place(group, busy) for group in waiting)), None)

    try:
        while taken < len(jobs) or waiting or running:
            if new := jobs[taken:]:
                most = max(machine.host_bytes([job]) for job in new)
                check_memory(most, machine.memory, "this machine")
                waiting, taken = waiting + machine.groups(new), len(jobs)
            while idle and (placed := next_to_start()):
                worker, (group, gpu) = idle.pop(), placed
                waiting.remove(group)
                # A GPU waits for the simulator, which then needs every core.
                allowed = [worker.core] if gpu is None else cores
                future = worker.submit(group, runs, allowed, _variables(machine, gpu))
                running[future] = worker, placed
            done, _ = wait(running, 0.25, FIRST_COMPLETED)
            tick([job for _, placed in running.values() for job in placed.group])
            for future in done:
                worker, (group, gpu) = running.pop(future)
                idle.append(worker)
                died = isinstance(future.exception(), BrokenProcessPool | KeyboardInterrupt)
                if died or gpu is not None:  # JAX never gives a GPU's memory back.
                    worker.close()
                failures = [DIED] * len(group) if died else future.result()
                # Each half goes on from its checkpoints, until the run that crashes is alone.
                crashed = isinstance(future.exception(), BrokenProcessPool) and len(group) > 1
                again = group if crashed else overfilled(group, failures)
                waiting[:0] = divided(again, 2)
                yield from (x for x in zip(group, failures, strict=True) if x[0] not in again)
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


def this_machine(jobs: list[Job], workers: int | None) -> Machine:
    gpus = find_gpus() if any(job.wants_gpu or job.cohort for job in jobs) else {}
    return Machine(free_memory(), gpus, -(-(workers or 1) // max(1, len(gpus))))


def _variables(machine: Machine, gpu: str | None) -> dict[str, str]:
    """JAX takes some memory on every GPU that it sees."""
    if gpu is not None:
        return {"CUDA_VISIBLE_DEVICES": gpu}
    return {"JAX_PLATFORMS": "cpu"} if machine.gpus else {}

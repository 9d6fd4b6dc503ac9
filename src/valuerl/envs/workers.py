"""Slow environments, stepped in worker processes."""

import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from itertools import chain, pairwise
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np
from loky.backend import get_context

from valuerl.envs.pool import EpisodeSeeds, Trace
from valuerl.envs.processes import CLOSING_SECONDS, end_after, kill_family
from valuerl.envs.serial import SerialPool
from valuerl.errors import RunError, UsageError
from valuerl.spaces.described import Spaces


class WorkerTraceback(Exception):
    """Shows where an exception was raised in a worker."""


class WorkerPool:
    """One SerialPool in each worker. The results don't depend on the number of workers."""

    def __init__(self, make: Callable[[], gym.Env], size: int, spaces: Spaces, workers: int):
        self.now = spaces.blank_step(size)
        bounds = np.linspace(0, size, min(workers, size) + 1).astype(int)
        self._shares = [range(start, stop) for start, stop in pairwise(bounds)]
        try:
            recipes = [cloudpickle.dumps((make, share, spaces)) for share in self._shares]
        except Exception as error:
            raise UsageError(f"env_workers can't send this environment function: {error}") from None
        # loky spawns without importing the main script again, so it needs no __main__ guard.
        context = get_context("loky")
        self._pipes, self._processes = [], []
        self._is_interrupted = False
        for recipe in recipes:
            pipe, far_end = context.Pipe()
            self._pipes.append(pipe)
            arguments = far_end, recipe, os.getpid()
            self._processes.append(context.Process(target=_serve, args=arguments))
            self._processes[-1].start()
            far_end.close()

    def begin(self, seeds: EpisodeSeeds) -> None:
        self._call("begin", [(seeds,) for _ in self._shares])

    def step(self, actions: np.ndarray, active: Sequence[int] | None = None) -> None:
        slots = np.arange(len(actions)) if active is None else np.asarray(active)
        picks = [(share.start <= slots) & (slots < share.stop) for share in self._shares]
        shares = zip(picks, self._shares, strict=True)
        self._call("step", [(actions[pick], slots[pick] - share.start) for pick, share in shares])

    def cut(self, slots: Sequence[int]) -> None:
        self._call("cut", [([i - s.start for i in slots if i in s],) for s in self._shares])

    def traces(self) -> list[Trace]:
        return list(chain(*self._call("traces", [() for _ in self._shares])))

    def restore(self, traces: list[Trace], position: int) -> list[bool]:
        arguments = [(traces[share.start : share.stop], position) for share in self._shares]
        return list(chain(*self._call("restore", arguments)))

    def close(self) -> None:
        """Workers get a while to close their environments, unless they were left in a step."""
        deadline = time.monotonic() + (0 if self._is_interrupted else CLOSING_SECONDS)
        try:
            for pipe in self._pipes:
                pipe.close()
            for process in self._processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:  # A signal may end the wait.
            for process in self._processes:
                if process.is_alive():
                    kill_family(process.pid)
                    process.join()

    def _call(self, method: str, arguments: Iterable[tuple]) -> list[Any]:
        try:
            for pipe, argument in zip(self._pipes, arguments, strict=True):
                pipe.send((method, argument))
            answers = [pipe.recv() for pipe in self._pipes]
        except (EOFError, ConnectionError):
            raise RunError("An environment's worker process died.") from None
        except KeyboardInterrupt:
            self._is_interrupted = True
            raise
        for share, (result, now) in zip(self._shares, answers, strict=True):
            if now is None:
                raise _rebuilt(*result)
            for ours, theirs in zip(self.now.arrays(), now.arrays(), strict=True):
                ours[share.start : share.stop] = theirs
        return [result for result, _ in answers]


def _rebuilt(pickled: bytes, text: str) -> BaseException:
    try:
        error = cloudpickle.loads(pickled)
    except Exception:
        error = RuntimeError(text.splitlines()[-1])
    error.__cause__ = WorkerTraceback(f"\n{text}")
    return error


def _serve(pipe: Connection, recipe: bytes, parent: int) -> None:
    end_after(parent, CLOSING_SECONDS)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # The trainer saves first, and then closes the pipe.
    with suppress(EOFError, ConnectionError):
        request = _receive(pipe)
        try:
            with closing(SerialPool(*cloudpickle.loads(recipe))) as pool:
                while request:
                    pipe.send((getattr(pool, request[0])(*request[1]), pool.now))
                    request = _receive(pipe)
        except Exception as error:
            pickled = b""
            with suppress(Exception):
                pickled = cloudpickle.dumps(error)
            pipe.send(((pickled, traceback.format_exc()), None))


def _receive(pipe: Connection) -> tuple[str, tuple] | None:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        return None

"""One training state for one or more runs, and the compiled calls that move it on."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from valuerl.agents.learning import State
from valuerl.agents.models import Model
from valuerl.envs.base import Source
from valuerl.envs.gymnax import GymnaxSource
from valuerl.replay.ring import Replay, Rows
from valuerl.runtime import has_accelerator, on_this_device, usable_cores
from valuerl.training.axis import RunAxis
from valuerl.training.collection import Collector
from valuerl.training.compiled import CompiledCollector
from valuerl.training.host import HostCollector
from valuerl.training.learner import Learner, Sums, Updates


class TrainingState(NamedTuple):
    agent: State
    older_model: Model  # From before the latest round's updates.
    replay: Replay


class Work(NamedTuple):
    """One run's share of the call that learns."""

    rows: Rows | None
    updates: Updates
    on_done: Callable[[Sums], None]


class Trainer:
    """Its runs differ in the seed and the environment alone. If `padded`, so may their numbers of
    actions, up to the learner's.

    With `overlap`, a round acts on the older model, so that the previous round's updates can run
    meanwhile. The results are the same whether they do or not.
    """

    def __init__(
        self,
        learner: Learner,
        source: Source | None,
        runs: int,
        closing: ExitStack,
        padded: bool = False,
    ) -> None:
        algorithm, self.learner, self.axis = learner.algorithm, learner, RunAxis(runs)
        nobody: Any = None
        self.state = TrainingState(nobody, nobody, self.axis.repeat(learner.ring.empty))
        self.padded = padded
        self.collector: Collector = (
            CompiledCollector(algorithm, self.axis, source.env, source.params)
            if isinstance(source, GymnaxSource)
            else HostCollector(algorithm, self.axis)
        )
        self._learn = self.axis.compile(learner.store_and_learn, donate=(1,))
        threaded = algorithm.settings.overlap and (len(usable_cores()) > 1 or has_accelerator())
        self._thread = closing.enter_context(ThreadPoolExecutor(1)) if threaded else None
        self._under_way: tuple[Callable[[], Any], Mapping[int, Work]] | None = None
        self._failure: Exception | None = None  # Of the call that learns, and so of every run.

    def put(self, run: int, agent: State, older_model: Model) -> None:
        others = None if self.state.agent is None else self.state[:2]
        self.state = TrainingState(
            *self.axis.put(others, run, (agent, older_model)), self.state.replay
        )

    def release(self) -> None:
        """Free the replays now. A traceback or a cycle may keep this object for long."""
        self._under_way = None
        del self.state

    def learn(self, work: Mapping[int, Work]) -> None:
        """Runs that have left get a stand-in's work, and their state is of no more use."""
        inputs = self.axis.stack({run: share[:2] for run, share in work.items()})
        self.state = self.state._replace(older_model=self.state.agent.model)
        call = partial(self._learn, self.state.agent, self.state.replay)
        if self._thread:
            self._under_way = _started(self._thread, call, jax.device_put(inputs)).result, work
        else:
            self._under_way = partial(call, *inputs), work
            self.settle()

    def settle(self) -> None:
        """Wait for the updates in flight. Call this before reading the agent or the replay."""
        if self._failure:
            raise self._failure
        under_way, self._under_way = self._under_way, None
        if under_way:
            result, work = under_way
            try:
                agent, replay, sums = result()
                sums = np.asarray(sums)  # A GPU's error may show only here.
            except Exception as error:
                self._failure = error
                raise
            self.state = self.state._replace(agent=agent, replay=replay)
            for run, share in work.items():
                share.on_done(self.axis.pick(sums, run))


def _started(thread: ThreadPoolExecutor, call: Callable[..., Any], inputs: Any) -> Future[Any]:
    """Return once the call is under way: a thread gets the GIL slowly from a busy simulator."""
    started = threading.Event()

    def learn() -> Any:
        started.set()
        return call(*inputs)

    future = thread.submit(on_this_device(learn))
    started.wait()
    return future

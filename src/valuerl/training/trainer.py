"""Rounds: collect a stretch of steps, then store them and learn."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from valuerl.agents.agent import Agent, AgentState
from valuerl.agents.models import Model
from valuerl.arrays import Array
from valuerl.envs.base import Source
from valuerl.envs.gymnax import GymnaxSource
from valuerl.errors import RunError
from valuerl.networks.layers import noise_size, perturb
from valuerl.replay.ring import Replay, Ring, Rows
from valuerl.runtime import has_accelerator, on_cpu, usable_cores
from valuerl.seeds import Stream, generator
from valuerl.settings.resolve import Resolved
from valuerl.spaces.described import Spaces, Step
from valuerl.training import schedules
from valuerl.training.cohort import compile_for_rounds, in_cohort
from valuerl.training.collection import Collector, set_dials
from valuerl.training.compiled import CompiledCollector
from valuerl.training.host import HostCollector
from valuerl.training.learner import Updates, plan_updates, store_and_learn
from valuerl.training.tally import Episode, Totals, tally
from valuerl.training.units import horizon_of


@dataclass
class Clock:
    rounds: int = 0
    steps: int = 0
    updates: int = 0
    updates_due: int = 0  # Ahead of `updates` if learning paused to refill a dropped replay.
    refill_until: int = 0
    longest_episode: int = 0
    shortest_terminated: int | None = None
    totals: Totals = field(default_factory=Totals)


def ring_for(s: Resolved, spaces: Spaces) -> Ring:
    """The replay, no larger than the budget can fill. Half of the rows could be resets."""
    most_rows = 2 * (s.steps + (s.round_length + 1) * s.num_envs)
    size = min(s.replay_size, 1 << most_rows.bit_length())  # Similar budgets share a compilation.
    return Ring(spaces, size, s.num_envs, s.n_step, s.gamma, s.prioritized)


class Trainer:
    """With `overlap`, a round acts on the weights from before the previous round's updates, so
    that those can run meanwhile. The results are the same whether they do or not.
    """

    def __init__(self, agent: Agent, source: Source, closing: ExitStack) -> None:
        s, spaces = agent.settings, agent.architecture.spaces
        self.agent, self.ring, self.clock = agent, ring_for(s, spaces), Clock()
        self.state = jax.device_put(agent.init(generator(s.seed, Stream.WEIGHTS)))
        self.replay = jax.jit(self.ring.empty)()
        self.older_model = self.state.model
        self.running = np.zeros((s.num_envs, 4))
        self.collector = _collector(agent, source, closing)
        self._learn = compile_for_rounds("learn", partial(store_and_learn, agent, self.ring), (1,))
        self._perturb = jax.jit(perturb)
        self._noise_size = agent.learning_noise_size(self.state.model)
        spare = len(usable_cores()) > 1 or has_accelerator()
        threaded = s.overlap and spare and not in_cohort()  # A cohort counts one call a member.
        self._thread = closing.enter_context(ThreadPoolExecutor(1)) if threaded else None
        self._learning: Future[Any] | None = None

    def round(self) -> list[Episode]:
        s, clock = self.agent.settings, self.clock
        rng = generator(s.seed, Stream.ACTING, clock.rounds)
        actor = self._actor(rng)
        dials, key = set_dials(s, actor, clock.steps, rng), rng.integers(2**32, size=2)
        trajectory = self.collector.collect(actor, dials, clock.steps, key.astype(np.uint32))
        trajectory.action[trajectory.steps.first] = 0  # A reset ignored it.

        self.settle()
        episodes = tally(trajectory, self.running, clock.totals, clock.steps)
        clock.steps += int((~trajectory.steps.first).sum())
        self._note_lengths(trajectory.steps, episodes)
        horizon = horizon_of(s, clock.shortest_terminated, clock.longest_episode)
        due = schedules.updates_due(s, clock.steps)
        count = due - clock.updates_due if clock.steps >= clock.refill_until else 0
        updates = plan_updates(
            self.agent, self._noise_size, clock.rounds, clock.updates_due, count, horizon
        )
        clock.rounds, clock.updates, clock.updates_due = (
            clock.rounds + 1,
            clock.updates + count,
            due,
        )
        self.older_model = self.state.model
        rows = Rows.of(trajectory.action, trajectory.steps, s.clip_rewards)
        if self._thread:
            self._start_learning(self._thread, *jax.device_put((rows, updates)))
        else:
            self._take(*self._learn(self.state, self.replay, rows, updates))
        clock.totals.updates += count
        return episodes

    def settle(self) -> None:
        """Wait for the updates in flight. Call this before reading the state or the replay."""
        learning, self._learning = self._learning, None
        if learning:
            self._take(*learning.result())

    def _note_lengths(self, steps: Step, episodes: list[Episode]) -> None:
        clock, lengths = self.clock, [episode.length for episode in episodes]
        clock.longest_episode = max(clock.longest_episode, int(self.running[:, 2].max()), *lengths)
        terminated = compress(lengths, steps.terminated[steps.terminated | steps.truncated])
        known = filter(None, [clock.shortest_terminated, *terminated])
        clock.shortest_terminated = min(known, default=None)

    def _start_learning(self, thread: ThreadPoolExecutor, rows: Rows, updates: Updates) -> None:
        """Return once the call is under way: a thread gets the GIL slowly from a busy simulator."""
        started, accelerated = threading.Event(), has_accelerator()

        def learn() -> Any:
            started.set()
            with on_cpu(not accelerated):
                return self._learn(self.state, self.replay, rows, updates)

        self._learning = thread.submit(learn)
        started.wait()

    def _actor(self, rng: np.random.Generator) -> Model:
        actors = self.agent.actors(
            self.older_model if self.agent.settings.overlap else self.state.model
        )
        actor = actors[self.clock.rounds % len(actors)]
        if self.agent.settings.noisy:
            return self._perturb(actor, rng.standard_normal(noise_size(actor), np.float32))
        return actor

    def _take(self, state: AgentState, replay: Replay, sums: Float[Array, "2"]) -> None:
        self.state, self.replay = state, replay
        loss, q = np.asarray(sums).tolist()
        if not np.isfinite(loss):
            raise RunError(
                f"At step {self.clock.steps:,}, the loss is NaN or infinite. A lower "
                "learning_rate, max_grad_norm, normalize or smaller rewards may help."
            )
        self.clock.totals.loss += loss
        self.clock.totals.q += q


def _collector(agent: Agent, source: Source, closing: ExitStack) -> Collector:
    if isinstance(source, GymnaxSource):
        return CompiledCollector(agent, source.env, source.params)
    s = agent.settings
    pool = source.training_pool(s.num_envs, agent.architecture.spaces, s.env_workers)
    closing.callback(pool.close)
    return HostCollector(agent, pool)

"""One run's part in training: its clock, its place on the axis, and what a checkpoint holds."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.learning import State
from valuerl.agents.models import Model
from valuerl.envs.base import Source
from valuerl.errors import RunError, UsageError
from valuerl.networks.pytree import by_name, from_named, misfit, to_named
from valuerl.networks.scaling import Horizon
from valuerl.replay.ring import Rows
from valuerl.seeds import Stream, generator
from valuerl.spaces.described import Step
from valuerl.training import schedules
from valuerl.training.collection import Trajectory, request
from valuerl.training.learner import Sums
from valuerl.training.padding import Padding
from valuerl.training.run_replay import RunReplay
from valuerl.training.tally import Episode, Totals, tally
from valuerl.training.trainer import Trainer, Work
from valuerl.training.units import horizon_of
from valuerl.training.warm_start import lengths_behind, with_weights

Arrays = dict[str, np.ndarray]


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


class Trainee:
    """A round is `collect`, each run's `count`, and `learn`.

    An error in collecting costs only the episodes under way. One in learning leaves weights, replay
    and clock that don't belong together, and then only `older_model` is sound.
    """

    work: Work
    collected: Trajectory | Exception

    def __init__(
        self,
        trainer: Trainer,
        place: int,
        algorithm: Algorithm,
        source: Source | None,
        closing: ExitStack,
    ) -> None:
        self.trainer, self.place, self.algorithm = trainer, place, algorithm
        self.settings = s = algorithm.settings  # Its budget and schedules may grow.
        self.ring, self.replay = trainer.learner.ring, RunReplay(trainer, place)
        self.clock, self._running = Clock(), np.zeros((s.num_envs, 4 + len(s.track or ())))
        self.is_whole, self.knows_episodes = True, not s.offline
        self.older_model_has_learned = False
        agent = algorithm.init(generator(s.seed, Stream.WEIGHTS))
        self._noise_size = algorithm.noise_size(agent.model)
        shared = trainer.learner.algorithm.spaces
        self._padding = Padding(agent.model.architecture, shared, trainer.padded)
        self._put(agent, agent.model)
        if not s.offline:
            trainer.collector.join(place, algorithm, source, closing)

    def begin(self, start: Model | None) -> None:
        """For a run that has no checkpoint to restore."""
        if start is not None:
            agent, clock = with_weights(self._own(self.trainer.state.agent), start), self.clock
            self._put(agent, agent.model)
            lengths = lengths_behind(start, self.settings.gamma)
            clock.shortest_terminated, clock.longest_episode = lengths

    @property
    def horizon(self) -> Horizon:
        return horizon_of(self.settings, self.clock.shortest_terminated, self.clock.longest_episode)

    @property
    def model(self) -> Model:
        self.settle()
        return self._own(self.trainer.state.agent.model)

    @property
    def older_model(self) -> Model:
        return self._own(self.trainer.state.older_model)

    @property
    def overdue(self) -> list[int]:
        return schedules.overdue(self.settings, self.clock.steps, self._running[:, 2]).tolist()

    def settle(self) -> None:
        self.trainer.settle()
        if not self.is_whole:
            raise RunError(
                f"At step {self.clock.steps:,}, the loss is NaN or infinite. A lower "
                "learning_rate, max_grad_norm, normalize or smaller rewards may help."
            )

    def count(self) -> list[Episode]:
        """Count the steps that were collected, and plan the updates that fall due."""
        clock, trajectory = self.clock, self.collected
        if isinstance(trajectory, Exception):
            raise trajectory
        self.settle()
        self.is_whole, self.older_model_has_learned = False, clock.updates > 0
        trajectory.action[trajectory.steps.first] = 0  # A reset ignored it.
        episodes = tally(trajectory, self._running, clock.totals, clock.steps)
        clock.steps += (new_steps := int((~trajectory.steps.first).sum()))
        self._note_lengths(trajectory.steps, episodes)
        self.plan_updates(self.rows_of(trajectory), new_steps)
        return episodes

    def rows_of(self, trajectory: Trajectory) -> Rows:
        return Rows.of(trajectory.action, trajectory.steps, self.settings.clip_rewards)

    def plan_updates(self, rows: Rows | None, new_steps: int) -> None:
        s, clock, horizon = self.settings, self.clock, self.horizon
        first, clock.updates_due = clock.updates_due, schedules.updates_due(s, clock.steps)
        due = range(first, clock.updates_due if clock.steps >= clock.refill_until else first)
        rng = generator(s.seed, Stream.LEARNING, clock.rounds)
        updates = self.trainer.learner.plan(s, due, new_steps, self._noise_size, horizon, rng)
        self.work = Work(rows, updates, self._learned)
        clock.rounds += 1
        clock.updates += len(due)
        clock.totals.updates += len(due)

    def saved(self) -> tuple[Arrays, dict[str, Any]]:
        """All but the replay."""
        self.settle()
        episodes = {}
        if self.knows_episodes:  # Environments that have failed may be mid-step, dead or hung.
            self.knows_episodes = False
            episodes = self.trainer.collector.snapshot(self.place)
            self.knows_episodes = True
        arrays = {
            **to_named(self._own(self.trainer.state.agent), "agent."),
            **to_named(self.older_model, "older_model."),
            **to_named(episodes, "envs."),
            "running": self._running,
        }
        return arrays, {"clock": asdict(self.clock)}

    def restore(self, arrays: Arrays, facts: dict[str, Any]) -> None:
        own = self._own(self.trainer.state.agent)
        stored = {name: x for name, x in arrays.items() if name.startswith("agent.")}
        if difference := misfit(stored, by_name(own, "agent.")):
            raise UsageError(f"This run's algorithm, network or optimizer changed: {difference}.")
        self.clock = Clock(**facts["clock"] | {"totals": Totals(**facts["clock"]["totals"])})
        self._running = arrays["running"].copy()
        agent = from_named(own, arrays, "agent.")
        older_model = from_named(own.model, arrays, "older_model.")
        self._put(agent, older_model)

    def continue_episodes(self, arrays: Arrays, has_replay: bool) -> str | None:
        """After `restore`. Returns a sentence on whatever could not go on as it was."""
        s = self.algorithm.settings
        if not self.clock.rounds:
            return None
        envs = {n.removeprefix("envs."): x for n, x in arrays.items() if n.startswith("envs.")}
        if has_replay and envs:
            cut = self.trainer.collector.restore(self.place, envs, self.clock.rounds)
            cause = f"{cut} episodes could not be repeated from their seed"
            return f"{cause}. They count as truncated, and new ones begin." if cut else None
        self.trainer.collector.restart(self.place, self.clock.rounds)
        if has_replay:
            return (
                "An error cut the episodes under way. They count as truncated, and new ones begin."
            )
        refill = max(s.warmup_steps, s.batch_size)
        self.clock.refill_until = self.clock.steps + refill
        return (
            f"The replay was dropped. New episodes begin, and refill it for {refill:,} steps "
            "before learning goes on."
        )

    def _own(self, tree: Any) -> Any:
        """As a lone run would have it."""
        return self._padding.removed(self.trainer.axis.pick(tree, self.place))

    def _put(self, agent: State, older_model: Model) -> None:
        self.trainer.put(self.place, *self._padding.added((agent, older_model)))

    def _note_lengths(self, steps: Step, episodes: list[Episode]) -> None:
        clock, lengths = self.clock, [episode.length for episode in episodes]
        clock.longest_episode = max(clock.longest_episode, int(self._running[:, 2].max()), *lengths)
        terminated = compress(lengths, steps.terminated[steps.terminated | steps.truncated])
        known = filter(None, [clock.shortest_terminated, *terminated])
        clock.shortest_terminated = min(known, default=None)

    def _learned(self, sums: Sums) -> None:
        totals, (loss, q, *own) = self.clock.totals, sums.tolist()
        self.is_whole = bool(np.isfinite(loss))
        totals.loss += loss
        totals.q += q
        for name, value in zip(self.trainer.learner.figures, own, strict=True):
            totals.figures[name] = totals.figures.get(name, 0.0) + value


def collect(trainees: Sequence[Trainee]) -> None:
    """For runs of one trainer. Each one's `count` raises whatever its environments did."""
    if trainees[0].settings.offline:
        return
    trainer, overlap, requests = trainees[0].trainer, trainees[0].settings.overlap, {}
    for one in () if overlap else trainees:
        one.settle()
    state = trainer.state
    models = trainer.axis.unstack(state.older_model if overlap else state.agent.model)
    for one in trainees:
        asked = request(one.algorithm, models[one.place], one.clock.rounds, one.clock.steps)
        requests[one.place] = asked._replace(cut=one.overdue)
        one.knows_episodes = False
    outcomes = trainer.collector.collect(requests)
    for one in trainees:
        one.collected = outcomes[one.place]
        one.knows_episodes = isinstance(one.collected, Trajectory)


def learn(trainees: Sequence[Trainee]) -> None:
    trainees[0].trainer.learn({one.place: one.work for one in trainees})

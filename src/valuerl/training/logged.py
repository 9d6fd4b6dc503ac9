"""Runs that have a log. It fills the replay before the first round, and the loop stays the same.

Beside new steps, it also goes round and round in lanes of its own, as if more environments played
it. So it keeps its share of any replay, and nothing that samples needs to know of it.
"""

from typing import Any

import jax
import numpy as np

from valuerl.data.log import Log
from valuerl.replay.ring import Rows
from valuerl.training.collection import Trajectory
from valuerl.training.tally import Episode
from valuerl.training.trainee import Arrays, Trainee

MOST_AT_ONCE = 2**18  # Numbers in the observations of one call that fills the replay.


class MixingTrainee(Trainee):
    def __init__(self, log: Log, *usual: Any) -> None:
        super().__init__(*usual)
        self._log, self._stride = log, -(-(len(log) - 1) // self.ring.num_envs)
        width = max(32, log.spaces.width) * self.ring.num_envs
        # Lanes overlap by a row or more, so that no step falls between two. Calls are of one size.
        calls = -(-(self._stride + 1) // max(1, MOST_AT_ONCE // width))
        self._piece = -(-(self._stride + 1) // calls)
        self._span = calls * self._piece

    def begin(self, start: Any) -> None:
        super().begin(start)
        log, clock = self._log, self.clock
        clock.longest_episode = max(clock.longest_episode, int(log.lengths.max()))
        known = [clock.shortest_terminated, *np.unique(log.lengths[log.terminated]).tolist()]
        clock.shortest_terminated = min(filter(None, known), default=None)
        self._fill(scaling=True)

    def continue_episodes(self, arrays: Arrays, has_replay: bool) -> str | None:
        if not has_replay:
            self._fill(scaling=False)
        return super().continue_episodes(arrays, has_replay)

    def rows_of(self, trajectory: Trajectory) -> Rows:
        logged = self._rows(self._now, len(trajectory.action), self.settings.num_envs)
        return jax.tree.map(lambda *x: np.concatenate(x, 1), super().rows_of(trajectory), logged)

    @property
    def _now(self) -> int:
        return self._span + self.clock.rounds * self.settings.round_length

    def _rows(self, time: int, count: int, first_lane: int = 0) -> Rows:
        lanes = np.arange(first_lane, self.ring.num_envs) * self._stride
        places = (np.arange(time, time + count)[:, None] + lanes) % len(self._log)
        steps = self.algorithm.spaces.stored_step(self._log.steps.rows(places))
        return Rows.of(self._log.action[places], steps, self.settings.clip_rewards)

    def _fill(self, scaling: bool) -> None:
        """A run with a log has its axis to itself."""
        state, begin = self.trainer.state, self._now - self._span
        store = jax.jit(self.trainer.learner.store, donate_argnums=1)
        agent, replay = state.agent, state.replay
        for time in range(begin, self._now, self._piece):
            rows = self._rows(time, self._piece)
            rows.first[0] |= time == begin
            agent, replay = store(agent, replay, rows, self.horizon, False)
        if scaling:
            state = state._replace(agent=agent, older_model=agent.model)
        self.trainer.state = state._replace(replay=replay)


class OfflineTrainee(MixingTrainee):
    """Its rounds collect nothing, and a step is an update. Checkpoints leave the log out."""

    def count(self) -> list[Episode]:
        self.settle()
        self.is_whole, self.older_model_has_learned = False, self.clock.updates > 0
        new_steps = min(self.settings.round_length, self.settings.steps - self.clock.steps)
        self.clock.steps += new_steps
        self.plan_updates(None, new_steps)
        return []

    def continue_episodes(self, arrays: Arrays, has_replay: bool) -> None:
        self._fill(scaling=False)

    @property
    def _now(self) -> int:
        return self._span

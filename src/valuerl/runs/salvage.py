"""Knowing how much of a trainer an error has left fit to save."""

import numpy as np

from valuerl.training.tally import Episode
from valuerl.training.trainer import Trainer


class WatchedTrainer(Trainer):
    """A round changes nothing but the environments until it has collected all its steps.

    So an error in collecting costs only the episodes under way. One in learning leaves weights,
    replay and clock that don't belong together, and then only `older_model` is sound.
    """

    is_whole = True
    has_learned = False  # Whether a round before the latest made updates.
    _knows_episodes = True

    def round(self) -> list[Episode]:
        rounds, self.has_learned = self.clock.rounds, self.clock.updates > 0
        try:
            return super().round()
        except BaseException:
            self._knows_episodes = False
            self.is_whole &= self.clock.rounds == rounds
            raise

    def settle(self) -> None:
        try:
            super().settle()
        except BaseException:
            self.is_whole = False
            raise

    def episodes_under_way(self) -> dict[str, np.ndarray]:
        """Nothing, once the environments have failed: they may be mid-step, dead or hung."""
        if not self._knows_episodes:
            return {}
        self._knows_episodes = False
        snapshot = self.collector.snapshot()
        self._knows_episodes = True
        return snapshot

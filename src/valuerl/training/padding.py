"""Runs with different numbers of actions on one axis. Only the axis ever holds the padding."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.models import Model
from valuerl.networks.network import Network
from valuerl.spaces.described import Spaces

ELEMENTWISE = ("adam", "adamw", "radam")  # Optimisers whose steps no further weight changes.


def can_pad(algorithm: Algorithm) -> bool:
    """Memory reads the last action, so its inputs would differ too."""
    s, actions = algorithm.settings, algorithm.spaces.actions
    is_plain = actions.kind == "discrete" and len(actions.sizes) == 1 and not actions.masked
    return algorithm.can_pad and is_plain and not s.memory and s.optimizer in ELEMENTWISE


@dataclass(frozen=True)
class Padding:
    """Between a run's own models, targets and moments, and those of the run with most actions."""

    own: Any  # The run's architecture.
    shared: Spaces
    is_needed: bool  # By some run on the axis. Then all have `real_actions`.

    def added[T](self, tree: T) -> T:
        real = np.arange(self.shared.actions.size) < self.own.spaces.actions.size
        return self._converted(tree, self.own.spaces, self.shared, real)

    def removed[T](self, tree: T) -> T:
        return self._converted(tree, self.shared, self.own.spaces, None)

    def _converted[T](self, tree: T, before: Spaces, after: Spaces, real: np.ndarray | None) -> T:
        if not self.is_needed and before == after:
            return tree

        def model(node: Any) -> Any:
            if not isinstance(node, Model):
                return node
            parts: Any = {"real_actions": real} if self.is_needed else {}
            return replace(node, architecture=replace(node.architecture, spaces=after), **parts)

        def network(node: Any) -> Any:
            if not isinstance(node, Network) or before.actions.size == after.actions.size:
                return node
            output = jax.tree.map(lambda x: self._resized(x, before, after), node.output)
            return replace(node, output=output)

        tree = jax.tree.map(model, tree, is_leaf=lambda node: isinstance(node, Model))
        return jax.tree.map(network, tree, is_leaf=lambda node: isinstance(node, Network))

    def _resized(self, weights: Any, before: Spaces, after: Spaces) -> np.ndarray:
        """The columns are V if dueling, then each action's atoms, then any steps left."""
        dueling, weights = self.own.dueling, np.asarray(weights)
        values, steps_left = np.split(weights, [weights.shape[1] - self.own.center_rewards], 1)
        width = values.shape[1] // (dueling + before.actions.size) * (dueling + after.actions.size)
        values = np.pad(values[:, :width], ((0, 0), (0, max(0, width - values.shape[1]))))
        return np.concatenate([values, steps_left], 1)

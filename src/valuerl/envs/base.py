"""Where environments come from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from valuerl.envs.pool import Pool
from valuerl.envs.serial import SerialPool, mask_reader
from valuerl.errors import UsageError
from valuerl.spaces.actions import describe_actions
from valuerl.spaces.described import Spaces
from valuerl.spaces.observations import describe_observations


@dataclass(frozen=True)
class Source:
    """Makes ordinary Gymnasium environments. Subclasses train on something faster."""

    make: Callable[[], gym.Env]
    name: str
    id: str | None = None  # What rebuilds it, if anything does.
    protocol: str = "Gymnasium"  # What a score on `make` is a score on.
    solved_at: float | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # Settings that follow from it.
    instance: gym.Env | None = None

    def describe(self) -> Spaces:
        if self.instance:
            return spaces_of(self.instance)
        with self.make() as env:
            return spaces_of(env)

    def training_pool(self, size: int, spaces: Spaces, workers: int) -> Pool:
        return self.episode_pool(size, spaces, workers)

    def episode_pool(self, size: int, spaces: Spaces, workers: int = 0) -> Any:
        """A pool in which each episode has its own seed, and slots can rest."""
        if workers:
            from valuerl.envs.workers import WorkerPool

            return WorkerPool(self.make, size, spaces, workers)
        return SerialPool(self.make, range(size), spaces)


def spaces_of(env: gym.Env) -> Spaces:
    """Describe the spaces. It takes one reset to learn whether there is an action mask."""
    leaves = describe_observations(env.observation_space)
    describe_actions(env.action_space, masked=False)
    answer = env.reset(seed=0)
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
        raise UsageError("The environment's reset must return (observation, info).")
    observation, info = answer
    for leaf in leaves:
        try:
            shape = np.shape(leaf.pick(observation))
        except (LookupError, TypeError):
            raise UsageError(f"The environment's reset gave no {leaf.name}.") from None
        if shape != leaf.shape and not (shape == () and leaf.shape == (1,)):
            raise UsageError(f"{leaf.name} has shape {shape}, and its space says {leaf.shape}.")
    mask = mask_reader(env)(info)
    actions = describe_actions(env.action_space, masked=mask is not None)
    if actions.masked:
        actions.flat_mask(mask)
    return Spaces(leaves, actions)


def time_limit(steps: int | None) -> dict[str, int]:
    """Evaluation never cuts an episode that a time limit would have let go on."""
    return {"eval_max_steps": steps} if steps and 0 < steps <= 10**9 else {}

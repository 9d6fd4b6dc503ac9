"""Where environments come from."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from valuerl.envs import answers
from valuerl.envs.pool import Pool
from valuerl.envs.serial import SerialPool
from valuerl.errors import UsageError
from valuerl.spaces.action_spaces import describe_actions
from valuerl.spaces.actions import choices_of
from valuerl.spaces.described import MASK_KEY, Spaces
from valuerl.spaces.numbers import Misfit
from valuerl.spaces.observations import describe_observations


@dataclass(frozen=True)
class Source:
    """Makes ordinary Gymnasium environments. Subclasses train on something faster."""

    make: Callable[..., gym.Env]  # Keywords, such as render_mode, are added to env_kwargs.
    name: str
    id: str | None = None  # What rebuilds it, if anything does.
    protocol: str = "Gymnasium"  # What a score on `make` is a score on.
    solved_at: float | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # Settings that follow from it.
    instance: gym.Env | None = None
    fingerprint: dict[str, str] = field(default_factory=dict)  # Of what it is made with.

    @property
    def is_copied_in_python(self) -> bool:
        """Not a native simulator, whose copies are sound, nor an instance, which has none."""
        return type(self) is Source and self.instance is None

    def opened(self) -> AbstractContextManager[gym.Env]:
        """An environment to look at. An instance stays open afterwards."""
        return nullcontext(self.instance) if self.instance else self.make()

    def describe(self) -> Spaces:
        with self.opened() as env:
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
    for name in ("observation_space", "action_space"):
        if not isinstance(space := getattr(env, name, None), gym.Space):
            found = "sets none" if space is None else f"sets a {type(space).__name__}"
            raise UsageError(f"The environment's {name} must be a Gymnasium space, and it {found}.")
    leaves = describe_observations(env.observation_space)
    describe_actions(env.action_space, masked=False)
    observation, info = answers.reset(env, 0)
    mask = answers.any_mask(env, observation, info)
    actions = describe_actions(env.action_space, masked=mask is not None)
    try:
        for leaf in leaves:
            leaf.given(observation)
        if actions.masked:
            choices_of(actions).flat_mask(mask)
    except Misfit as misfit:
        raise UsageError(f"In the answer of the environment's reset, {misfit}.") from None
    is_observed = actions.masked and answers.given_mask(env, info) is None
    if is_observed and not any(leaf.path[:1] == (MASK_KEY,) for leaf in leaves):
        raise UsageError(f"The observation has the key {MASK_KEY!r}, and its space doesn't.")
    return Spaces(leaves, actions, is_observed)


def unshared(value: Any) -> Any:
    """Keywords for one copy, which may pop from their dicts and lists. Other objects stay as is."""
    if type(value) is dict:
        return {key: unshared(part) for key, part in value.items()}
    return type(value)(map(unshared, value)) if type(value) in (list, tuple) else value


def time_limit(steps: int | None) -> dict[str, int]:
    """Evaluation never cuts an episode that a time limit would have let go on."""
    return {"eval_max_steps": steps} if steps and 0 < steps <= 10**9 else {}

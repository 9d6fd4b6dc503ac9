"""A user's function in the place of a policy. It sees and answers just as the environment does."""

import inspect
import reprlib
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from valuerl.envs import answers
from valuerl.errors import UsageError

Act = Callable[[Any, float, Any], Any]  # From an observation, the reward with it, and its mask.


def by_function(function: Callable[..., Any]) -> Callable[[], Act]:
    """One with a parameter `action_mask` is given the mask too."""
    with suppress(ValueError):  # Some built-in functions have no signature.
        if "action_mask" in inspect.signature(function).parameters:
            return lambda: lambda seen, _, mask: function(seen, action_mask=mask)
    return lambda: lambda seen, *_: function(seen)


class Steered(gym.Wrapper):
    """Takes the baseline's action in place of the one that it is given."""

    def __init__(self, env: gym.Env, name: str, start: Callable[[], Act], masked: bool) -> None:
        super().__init__(env)
        self._name, self._start, self._masked = name, start, masked
        self.action: Any = None  # The next one.

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = answers.reset(self.env, seed)
        self._act = self._start()
        self._decide(observation, 0.0, info)
        return observation, info

    def step(self, action: Any) -> Any:
        answer = answers.step(self.env, self.action)
        observation, reward, terminated, truncated, info = answer
        if not (terminated or truncated):
            self._decide(observation, reward, info)
        return answer

    def _decide(self, observation: Any, reward: float, info: dict) -> None:
        mask = answers.any_mask(self.env, observation, info) if self._masked else None
        # A copy, or a function that changes its argument would change the environment's state.
        seen = observation.copy() if type(observation) is np.ndarray else deepcopy(observation)
        action = self._act(seen, reward, mask)
        try:
            self.action = _within(self.action_space, action)
        except (ValueError, TypeError, LookupError):
            raise UsageError(
                f"{self._name} answered {reprlib.repr(action)} to {reprlib.repr(observation)}, "
                f"and that is not in the action space, {self.action_space}."
            ) from None


def _within(space: Any, action: Any) -> Any:
    """The action in the space's own type, such as 3 for 3.0, or an array for a list."""
    if (
        type(action) is int
        and type(space) is spaces.Discrete
        and 0 <= action - space.start < space.n
    ):
        return action
    if isinstance(space, spaces.Dict):
        return {key: _within(part, action[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_within(*pair) for pair in zip(space, action, strict=True))
    given = np.asarray(action, float).reshape(space.shape)
    with np.errstate(invalid="ignore"):
        typed = given.astype(space.dtype)
    if not space.contains(typed) or (typed.dtype.kind != "f" and (typed != given).any()):
        raise ValueError
    return int(typed) if isinstance(space, spaces.Discrete) else typed

"""The one place where what `reset` and `step` return is checked."""

import re
import traceback
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from valuerl.envs.layers import layers
from valuerl.errors import UsageError
from valuerl.spaces.described import MASK_KEY
from valuerl.spaces.numbers import Misfit, as_flag, one_number

Info = dict[str, Any]

_RESET_ANSWER = "The environment's reset must return (observation, info)."
_STEP_ANSWER = (
    "The environment's step must return five values, as in Gymnasium: "
    "(observation, reward, terminated, truncated, info)."
)


def reset(env: gym.Env, seed: int) -> tuple[Any, Info]:
    try:
        answer = env.reset(seed=seed)
    except (TypeError, ValueError) as error:
        if re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            raise UsageError(
                "The environment's reset must take seed and options, as in Gymnasium: "
                f"def reset(self, *, seed=None, options=None). {error}."
            ) from None
        if _failed_to_unpack(error, "reset"):
            raise UsageError(_RESET_ANSWER) from None
        raise
    is_pair = isinstance(answer, tuple | list) and len(answer) == 2
    if not (is_pair and isinstance(answer[1], dict | None)):
        raise UsageError(_RESET_ANSWER)
    return answer[0], answer[1] or {}


def step(env: gym.Env, action: Any) -> tuple[Any, float, bool, bool, Info]:
    try:
        answer = env.step(action)
    except (TypeError, ValueError) as error:
        if _failed_to_unpack(error, "step"):
            raise UsageError(_STEP_ANSWER) from None
        raise
    try:
        observation, reward, terminated, truncated, info = answer
    except (TypeError, ValueError):
        raise UsageError(_STEP_ANSWER) from None
    # This runs at every step, so the usual types cost no call.
    if not isinstance(reward, (float, int)):
        reward = one_number(reward, "the reward")
    if type(terminated) is not bool:
        terminated = as_flag(terminated, "terminated")
    if type(truncated) is not bool:
        truncated = as_flag(truncated, "truncated")
    if info is None:
        info = {}
    elif not isinstance(info, dict):
        raise UsageError(f"The info from step must be a dict, not {type(info).__name__}.")
    return observation, reward, terminated, truncated, info


def tracked(info: Info, keys: Sequence[str]) -> list[float]:
    """A key that a step's `info` lacks counts as 0."""
    try:
        return [
            0 if (x := info.get(key)) is None else one_number(x, f"info[{key!r}]") for key in keys
        ]
    except Misfit as misfit:
        raise UsageError(f"To be tracked, {misfit}.") from None


def given_mask(env: gym.Env, info: Info) -> Any:
    """The action mask in `info`, or else from an `action_masks` method or attribute, or None."""
    if MASK_KEY in info:
        return info[MASK_KEY]
    for layer in reversed(layers(env)):
        # The class first, or an AttributeError inside a property would pass for no mask.
        if hasattr(type(layer), "action_masks") or hasattr(layer, "action_masks"):
            masks = layer.action_masks
            return masks() if callable(masks) else masks
    return None


def any_mask(env: gym.Env, observation: Any, info: Info) -> Any:
    """The given mask, or else the one in the observation, or None."""
    mask = given_mask(env, info)
    return observation.get(MASK_KEY) if mask is None and isinstance(observation, dict) else mask


def _failed_to_unpack(error: Exception, method: str) -> bool:
    """Whether a wrapper of Gymnasium's, such as its time limit, met the wrong answer first."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_wrapper = isinstance(frame.f_locals.get("self"), gym.Wrapper)
    in_gymnasium = frame.f_globals["__name__"].startswith("gymnasium.")
    return in_wrapper and in_gymnasium and frame.f_code.co_name == method and "unpack" in str(error)

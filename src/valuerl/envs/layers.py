"""What can be told of an environment from its spec and from the wrappers around it."""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import gymnasium as gym

from valuerl.settings.environment import plain

WRAPPED_REWARDS = "rewards as wrapped by"  # In the protocol of a score that may not be raw.


def layers(env: gym.Env) -> list[gym.Env]:
    """The bare environment, and then each wrapper around it."""
    return [*layers(env.env), env] if isinstance(env, gym.Wrapper) else [env]


def step_limit(env: gym.Env) -> int | None:
    """A TimeLimit shows in the spec only where there is one, and only the outermost does."""
    limits = [x._max_episode_steps for x in layers(env) if isinstance(x, gym.wrappers.TimeLimit)]
    return min(limits, default=env.spec.max_episode_steps if env.spec else None)


def reward_changers(env: gym.Env) -> Iterator[str]:
    """The names of the wrappers that change rewards, or that have their own `step` and so may."""
    for layer in layers(env)[1:]:
        is_known = type(layer).step.__module__.startswith(("gymnasium.", "valuerl."))
        if isinstance(layer, gym.RewardWrapper | gym.wrappers.NormalizeReward) or not is_known:
            yield type(layer).__name__


def fingerprint(env: gym.Env) -> dict[str, str]:
    """Of what `gymnasium.make` was given, if it made this environment."""
    spec = env.unwrapped.spec
    return digests({**spec.kwargs, "id": spec.id, "time limit": step_limit(env)}) if spec else {}


def digests(keywords: dict[str, Any]) -> dict[str, str]:
    """Enough to tell that a keyword has changed. Its value may be a secret."""
    found = {}
    for key, value in keywords.items():
        with suppress(ValueError):  # What is not plain data can't be compared.
            if key != "render_mode":
                found[key] = blake2b(_text(plain(value)).encode(), digest_size=4).hexdigest()
    return found


def _text(value: object) -> str:
    """The same for equal values, and for a tuple and its list."""
    if isinstance(value, dict):
        return str({key: _text(part) for key, part in sorted(value.items())})
    if isinstance(value, tuple | list):
        return str([_text(part) for part in value])
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)

"""EnvPool's versions of environments."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from valuerl.envs.base import Source, time_limit
from valuerl.envs.native import NativePool, SingleEnv
from valuerl.envs.pool import Pool
from valuerl.errors import UsageError, unknown
from valuerl.imports import import_extra
from valuerl.runtime import usable_cores
from valuerl.spaces.described import Spaces

# Keys of EnvPool's configuration that shape the pool, and not the environment.
POOL_KEYS = {
    "num_envs": "Use the setting num_envs.",
    "seed": "Use the setting seed.",
    "env_seed": "Use the setting seed.",
    "batch_size": "All environments step together.",
    "num_threads": "It follows from the cores.",
    "max_num_players": "There is one player.",
    "gym_reset_return_info": "It is always on.",
}


def _start(name: str, kwargs: dict[str, Any], seeds: list[int]) -> tuple[Any, Any]:
    threads = max(1, min(len(seeds), len(usable_cores()) - 1))  # One core is the learner's.
    with _quietly():
        envs = import_extra("envpool", "envpool").make_gymnasium(
            name, num_envs=len(seeds), num_threads=threads, env_seed=seeds, **kwargs
        )
        return envs, envs.reset()[0]


def _quietly() -> warnings.catch_warnings:
    """EnvPool gives float64 bounds to float32 boxes, and Gymnasium warns of each."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


@dataclass(frozen=True)
class EnvPoolSource(Source):
    kwargs: dict[str, Any] = field(default_factory=dict)

    def training_pool(self, size: int, spaces: Spaces, workers: int) -> Pool:
        return NativePool(partial(_start, self.name, self.kwargs), size, spaces)


def envpool_source(name: str, kwargs: Mapping[str, Any]) -> Source:
    envpool = import_extra("envpool", "envpool")
    if name not in envpool.list_all_envs() and not name.startswith("ALE/"):
        raise unknown("EnvPool environment", name, envpool.list_all_envs())
    config = {} if name.startswith("ALE/") else envpool.make_spec(name).config._asdict()
    if not config or "repeat_action_probability" in config:
        raise UsageError("Atari runs on ALE's own native simulator. Use ALE/Game-v5 alone.")
    if config["max_num_players"] > 1:
        raise UsageError(f"EnvPool's {name} has several players, and valuerl trains one agent.")
    for key in kwargs:
        if key in POOL_KEYS:
            raise UsageError(f"env_kwargs can't set EnvPool's {key}. {POOL_KEYS[key]}")
        if key not in config:
            raise unknown("key in env_kwargs for EnvPool:", key, config.keys() - POOL_KEYS.keys())
    try:
        spec = envpool.make_spec(name, **kwargs)
    except (AssertionError, TypeError, ValueError, RuntimeError):
        usual = {key: config[key] for key in kwargs}
        raise UsageError(
            f"EnvPool's {name} refuses env_kwargs {dict(kwargs)}. Its own values are {usual}."
        ) from None
    with _quietly():
        spaces = spec.observation_space, spec.action_space
    threshold = getattr(spec.config, "reward_threshold", np.inf)
    return EnvPoolSource(
        make=partial(SingleEnv, partial(_start, name, dict(kwargs)), *spaces),
        name=name,
        id=name,
        protocol=f"EnvPool's {name}",
        solved_at=threshold if np.isfinite(threshold) else None,
        defaults=time_limit(spec.config.max_episode_steps),
        kwargs=dict(kwargs),
    )

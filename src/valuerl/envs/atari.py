"""Atari games, through ALE's native vector environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from valuerl.envs.base import Source
from valuerl.envs.native import NativePool, SingleEnv
from valuerl.envs.pool import Pool
from valuerl.envs.registered import registered_source
from valuerl.errors import UsageError, unknown
from valuerl.runtime import usable_cores
from valuerl.spaces.described import Spaces

# What env_kwargs may change. Rewards stay raw, and a lost life never ends an episode: ALE's
# switches for those lose the score, or restart the game.
OPTIONS = {
    "frameskip": 4,
    "stack_num": 4,
    "img_height": 84,
    "img_width": 84,
    "maxpool": True,
    "noop_max": 30,
    "use_fire_reset": True,
    "full_action_space": False,
    "max_num_frames_per_episode": 108_000,
}


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"


def start_games(options: dict[str, Any], seeds: list[int]) -> tuple[Any, np.ndarray]:
    from ale_py.vector_env import AtariVectorEnv

    threads = min(len(seeds), len(usable_cores()))
    games = AtariVectorEnv(
        num_envs=len(seeds), num_threads=threads, reward_clipping=False, **options
    )
    return games, games.reset(seed=np.array(seeds))[0]


def _single(options: dict[str, Any]) -> gym.Env:
    from ale_py.vector_env import AtariVectorEnv

    probe = AtariVectorEnv(num_envs=1, num_threads=1, **options)
    spaces = probe.single_observation_space, probe.single_action_space
    probe.close()
    return SingleEnv(partial(start_games, options), *spaces)


@dataclass(frozen=True)
class AtariSource(Source):
    options: dict[str, Any] = field(default_factory=dict)

    def describe(self) -> Spaces:
        spaces = super().describe()
        frames = replace(spaces.leaves[0], kind="image", channel_axes=(0,), stacked=True)
        return replace(spaces, leaves=(frames,))

    def training_pool(self, size: int, spaces: Spaces, workers: int) -> Pool:
        return NativePool(partial(start_games, self.options), size, spaces)


def atari_source(
    reference: str, spec: EnvSpec, kwargs: Mapping[str, Any], sticky: float | None
) -> Source:
    from ale_py import ALEInterface, LoggerMode

    ALEInterface.setLoggerMode(LoggerMode.Error)
    if "repeat_action_probability" in kwargs:
        raise UsageError("Set repeat_action_probability through the setting sticky_actions.")
    sticky = spec.kwargs["repeat_action_probability"] if sticky is None else sticky
    defaults = {"sticky_actions": sticky, "clip_rewards": True}
    protocol = f"ALE, sticky actions {sticky:g}, whole games"
    if kwargs.get("obs_type") == "ram":
        source = registered_source(reference, spec, {**kwargs, "repeat_action_probability": sticky})
        defaults["eval_max_steps"] = OPTIONS["max_num_frames_per_episode"]
        return replace(source, protocol=f"{protocol}, RAM", defaults=defaults)

    for name, value in kwargs.items():
        if name not in OPTIONS:
            raise unknown("key in env_kwargs for Atari pixels:", name, [*OPTIONS, "obs_type"])
        if type(value) is not type(OPTIONS[name]):
            raise UsageError(f"{name} in env_kwargs must be like {OPTIONS[name]}, not {value!r}.")
    options = OPTIONS | dict(kwargs)
    defaults["eval_max_steps"] = options["max_num_frames_per_episode"]
    protocol += f", {options['frameskip']} frames a step, up to {options['noop_max']} no-ops first"
    native = {"game": spec.kwargs["game"], "repeat_action_probability": sticky, **options}
    make = partial(_single, native)
    return AtariSource(make, spec.id, reference, protocol, None, defaults, options=native)

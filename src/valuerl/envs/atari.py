"""Atari games, through ALE's native vector environment."""

import inspect
from collections.abc import Mapping
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from valuerl.envs.base import Source, time_limit
from valuerl.envs.layers import digests
from valuerl.envs.native import EpisodePool, NativePool, SingleEnv
from valuerl.envs.pool import Pool
from valuerl.envs.registered import registered_source
from valuerl.envs.wrapping import wrapped
from valuerl.errors import UsageError, unknown
from valuerl.runtime import usable_cores
from valuerl.settings.environment import Wrapping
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
USUAL_STICKY_ACTIONS = 0.25  # ALE's own, for an id that doesn't say.


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == "ale_py.env:AtariEnv"


def start_games(options: dict[str, Any], seeds: list[int]) -> tuple[Any, np.ndarray]:
    from ale_py.vector_env import AtariVectorEnv

    threads = min(len(seeds), len(usable_cores()))
    games = AtariVectorEnv(
        num_envs=len(seeds), num_threads=threads, reward_clipping=False, **options
    )
    return games, games.reset(seed=np.array(seeds))[0]


@cache  # Loading a game takes a tenth of a second, and keeps all other threads waiting.
def _spaces(**options: Any) -> tuple[gym.Space, gym.Space]:
    from ale_py.vector_env import AtariVectorEnv

    with closing(AtariVectorEnv(num_envs=1, num_threads=1, **options)) as probe:
        return probe.single_observation_space, probe.single_action_space


def _single(options: dict[str, Any]) -> gym.Env:
    return SingleEnv(partial(start_games, options), *deepcopy(_spaces(**options)), reseeds=True)


@dataclass(frozen=True)
class AtariSource(Source):
    options: dict[str, Any] = field(default_factory=dict)

    def describe(self) -> Spaces:
        spaces = super().describe()
        frames = replace(spaces.leaves[0], kind="image", channel_axes=(0,), stacked=True)
        return replace(spaces, leaves=(frames,))

    def training_pool(self, size: int, spaces: Spaces, workers: int) -> Pool:
        return NativePool(partial(start_games, self.options), size, spaces)

    def episode_pool(self, size: int, spaces: Spaces, workers: int = 0) -> Any:
        return EpisodePool(self.make, range(size), spaces)


class NoopStart(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Starts each game after some idle frames. Without sticky actions, nothing else varies."""

    def __init__(self, env: gym.Env, noop_max: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, noop_max=noop_max)
        gym.Wrapper.__init__(self, env)
        self._noop_max = noop_max

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        from ale_py import Action

        _, info = self.env.reset(seed=seed, options=options)
        ale = self.get_wrapper_attr("ale")
        for _ in range(self.np_random.integers(self._noop_max + 1)):
            ale.act(Action.NOOP)
        return ale.getRAM(), info


def atari_source(
    reference: str, spec: EnvSpec, kwargs: Mapping[str, Any], sticky: float | None
) -> Source:
    from ale_py import ALEInterface, LoggerMode

    ALEInterface.setLoggerMode(LoggerMode.Error)
    if "repeat_action_probability" in kwargs:
        raise UsageError("Set repeat_action_probability through the setting sticky_actions.")
    chosen = {name: x for name, x in spec.kwargs.items() if x is not None} | dict(kwargs)
    if "game" not in chosen:
        raise UsageError(f"{spec.id} is registered with no game.")
    own_sticky = chosen.pop("repeat_action_probability", USUAL_STICKY_ACTIONS)
    sticky = own_sticky if sticky is None else sticky
    if chosen.get("obs_type") != "ram" and _is_bare_console(spec) and "frameskip" not in kwargs:
        chosen.pop("frameskip", None)
    build = _ram_source if chosen.get("obs_type") == "ram" else _pixel_source
    source = build(reference, spec, chosen | {"repeat_action_probability": sticky})
    return replace(
        source,
        protocol=f"ALE, sticky actions {sticky:g}, whole games, {source.protocol}",
        defaults=source.defaults | {"sticky_actions": sticky, "clip_rewards": True},
    )


def _is_bare_console(spec: EnvSpec) -> bool:
    """ALE's older ids leave it to the preprocessing of pixels to skip frames."""
    from ale_py.registration import rom_id_to_name

    game = rom_id_to_name(str(spec.kwargs.get("game")))
    return spec.id in (f"{game}{kind}-v{n}" for kind in ("", "NoFrameskip") for n in (0, 4))


def _ram_source(reference: str, spec: EnvSpec, chosen: dict[str, Any]) -> Source:
    noop_max = chosen.pop("noop_max", OPTIONS["noop_max"])
    _check_option("noop_max", noop_max)
    spec = replace(spec, kwargs={k: x for k, x in spec.kwargs.items() if k != "noop_max"})
    source = registered_source(reference, spec, chosen)
    frames = chosen.get("max_num_frames_per_episode", OPTIONS["max_num_frames_per_episode"])
    return replace(
        source,
        make=partial(wrapped, source.make, [Wrapping(NoopStart, {"noop_max": noop_max})]),
        protocol=f"RAM, up to {noop_max} no-ops first",
        defaults=time_limit(frames),
    )


def _pixel_source(reference: str, spec: EnvSpec, chosen: dict[str, Any]) -> Source:
    from ale_py import AtariEnv

    for name in ("max_episode_steps", "additional_wrappers"):
        if getattr(spec, name):
            raise UsageError(
                f"{spec.id} is registered with {name}, which ALE's native simulator lacks. Use "
                "max_num_frames_per_episode, or the setting wrappers."
            )
    if (obs_type := chosen.pop("obs_type", "grayscale")) != "grayscale":
        raise UsageError(f"Atari's obs_type may be 'grayscale' or 'ram', not {obs_type!r}.")
    game = {name: chosen.pop(name) for name in ("game", "repeat_action_probability")}
    ordinary = inspect.signature(AtariEnv).parameters
    for name, value in chosen.items():
        if name in OPTIONS:
            _check_option(name, value)
        elif name not in ordinary:
            raise unknown("key in env_kwargs for Atari pixels:", name, [*OPTIONS, "obs_type"])
        elif value != ordinary[name].default:
            raise UsageError(
                f"{spec.id} can't have {name}={value!r}: ALE's native simulator, which gives the "
                f"pixels, has no {name}. Use obs_type='ram', or a function that makes the game."
            )
    options = game | {name: chosen.get(name, usual) for name, usual in OPTIONS.items()}
    return AtariSource(
        make=partial(_single, options),
        name=spec.id,
        id=reference,
        protocol=f"{options['frameskip']} frames a step, up to {options['noop_max']} no-ops first",
        solved_at=spec.reward_threshold,
        defaults=time_limit(options["max_num_frames_per_episode"]),
        fingerprint=digests(options),
        options=options,
    )


def _check_option(name: str, value: Any) -> None:
    usual = OPTIONS[name]
    if type(value) is not type(usual) or (type(value) is int and value < (name != "noop_max")):
        raise UsageError(f"Atari's {name} must be like {usual}, not {value!r}.")

"""Writing down the decisions of a policy or a baseline, as `data` reads them."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym
import jax
import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from valuerl.data import datasets, flat
from valuerl.envs import answers
from valuerl.envs.base import Source
from valuerl.envs.pool import EpisodeSeeds
from valuerl.envs.source import EnvLike
from valuerl.envs.wrappers import ActionDisturb
from valuerl.errors import UsageError
from valuerl.evaluation.api import player_for, slots_for
from valuerl.evaluation.baselines import Baseline
from valuerl.evaluation.playing import Evaluator
from valuerl.imports import import_extra
from valuerl.policy import Policy
from valuerl.seeds import Stream
from valuerl.settings.schema import Seed, Share, Size, validate
from valuerl.shipping.destination import destination
from valuerl.spaces.described import MASK_KEY, Spaces
from valuerl.storage.files import replacing
from valuerl.storage.folder import PathLike

MOST_COLUMNS = 4096
Episode = dict[str, list[Any]]  # With the fields of Minari's, and its masks.


class _Options(BaseModel):
    episodes: Annotated[Size, Field(le=1_000_000)]
    seed: Seed
    action_disturb: Share
    max_steps: Size | None


def record(
    policy: Any,
    env: EnvLike | None = None,
    *,
    out: PathLike | None = None,
    episodes: int = 100,
    seed: int = 0,
    action_disturb: float = 0.0,
    max_steps: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
) -> pd.DataFrame | Path:
    """Play a policy, a run or a baseline, and log each step.

    `out` is a .csv or .parquet file, or `minari:ID`, and must be new. Without it the log comes back
    as a DataFrame. `action_disturb` is the share of random actions, which are logged as taken.
    """
    given = {name: value for name, value in locals().items() if name in _Options.model_fields}
    options, is_dataset = validate(_Options, given), str(out).startswith(datasets.PREFIX)
    if is_dataset:
        datasets.check_new(str(out))
    path = None if is_dataset or out is None else _new_file(out)
    player, source = player_for(policy, env, env_kwargs, wrappers, options.max_steps, ())
    spaces = player.spaces
    if not is_dataset and sum(np.prod(leaf.shape) for leaf in spaces.leaves) > MOST_COLUMNS:
        raise UsageError(
            f"These observations need more than {MOST_COLUMNS:,} columns. Record them as a Minari "
            f"dataset: --out {datasets.PREFIX}my/log-v0"
        )
    with source.opened() as opened:
        own_spaces = opened.observation_space, opened.action_space
    played = _play(player, source, options)
    if is_dataset:
        author = player.name if isinstance(player, Baseline) else "valuerl"
        return datasets.write_dataset(str(out), [*map(_as_arrays, played)], own_spaces, author)
    table = _table(played, spaces, own_spaces[1])
    if path is None:
        return table
    with replacing(path) as draft:
        (table.to_csv if path.suffix.lower() == ".csv" else table.to_parquet)(draft, index=False)
    return path


def _new_file(out: PathLike) -> Path:
    path = destination(out, [".csv", ".parquet"])
    if path.exists():
        raise UsageError(f"{path} exists, and record never overwrites a log. Choose a new name.")
    if path.suffix.lower() == ".parquet":
        import_extra("pyarrow", "parquet")
    return path


def _play(player: Policy, source: Source, options: _Options) -> list[Episode]:
    by_seed: dict[int, Episode] = {}
    slots = slots_for(source, player.spaces, options.episodes, options.seed, Stream.RECORDING)
    make = partial(_recorded, source.make, player.spaces, by_seed, options.action_disturb)
    source = replace(source, make=player.steered(make) if isinstance(player, Baseline) else make)
    with closing(source.episode_pool(slots, player.spaces)) as pool:
        which = options.episodes, options.seed, Stream.RECORDING
        Evaluator(pool, "").play(
            player, *which, "random" if isinstance(player, Baseline) else "greedy"
        )
    seeds = EpisodeSeeds(options.seed, Stream.RECORDING, 0, 1)
    return [by_seed[seeds.of(0, number)] for number in range(options.episodes)]


def _recorded(make: Any, spaces: Spaces, by_seed: dict[int, Episode], chance: float) -> gym.Env:
    env = _Recorder(make(), spaces, by_seed)
    return ActionDisturb(env, chance) if chance else env


class _Recorder(gym.Wrapper):
    def __init__(self, env: gym.Env, spaces: Spaces, by_seed: dict[int, Episode]) -> None:
        super().__init__(env)
        self._spaces, self._by_seed = spaces, by_seed
        self._has_masks = spaces.actions.masked and not spaces.mask_in_observation

    def reset(self, *, seed: Any = None, options: dict | None = None) -> tuple[Any, dict]:
        observation, info = answers.reset(self.env, seed)
        names = "observations", "actions", "rewards", "terminations", "masks"
        self._episode = self._by_seed[seed] = {name: [] for name in names}
        self._see(observation, info)
        return observation, info

    def step(self, action: Any) -> Any:
        self._episode["actions"].append(_copied(self.action_space, action))
        observation, reward, terminated, _, info = answer = answers.step(self.env, action)
        self._episode["rewards"].append(float(reward))
        self._episode["terminations"].append(terminated)
        self._see(observation, info)
        return answer

    def _see(self, observation: Any, info: dict) -> None:
        self._episode["observations"].append(_copied(self.observation_space, observation))
        if self._has_masks:
            mask, actions = answers.given_mask(self.env, info), self._spaces.choices
            every = self._spaces.blank_step().mask
            self._episode["masks"].append(every if mask is None else actions.flat_mask(mask))


def _copied(space: Any, value: Any) -> Any:
    """Environments reuse their arrays, and some give lists for them."""
    if space.shape is not None:
        return np.array(value).reshape(space.shape)
    if isinstance(space, gym.spaces.Dict):
        return {key: _copied(part, value[key]) for key, part in space.items()}
    return tuple(_copied(part, value[i]) for i, part in enumerate(space))


def _stacked(values: list[Any]) -> Any:
    is_nested = isinstance(values[0], dict | tuple)
    return jax.tree.map(lambda *x: np.array(x), *values) if is_nested else np.array(values)


def _as_arrays(episode: Episode) -> dict[str, Any]:
    arrays = {name: _stacked(values) for name, values in episode.items() if values}
    is_last = np.arange(len(arrays["rewards"]))[::-1] == 0
    infos = {MASK_KEY: arrays.pop("masks")} if "masks" in arrays else {}
    return arrays | {"truncations": is_last & ~arrays["terminations"], "infos": infos}


def _table(episodes: list[Episode], spaces: Spaces, action_space: gym.Space) -> pd.DataFrame:
    """An episode that was cut ends with a row that has only its last observation."""
    steps = np.array([len(x["rewards"]) for x in episodes])
    rows = steps + [not x["terminations"][-1] for x in episodes]
    acts = np.concatenate([np.arange(n) < k for n, k in zip(rows, steps, strict=True)])

    def joined(name: str) -> Any:
        return _stacked([x for one, n in zip(episodes, rows, strict=True) for x in one[name][:n]])

    def columns(whole: str, arrays: Any) -> Iterator[tuple[str, np.ndarray]]:
        for path, x in arrays:
            names = flat.names_of(whole, path, x.shape[1:])
            yield from zip(names, x.reshape(len(x), -1).T, strict=True)

    seen = joined("observations")
    states = dict(columns("observation", [(x.path, x.pick(seen)) for x in spaces.leaves]))
    if episodes[0]["masks"]:
        states |= columns(MASK_KEY, [((), joined("masks").astype(np.int8))])
    decisions = dict(columns("action", flat.arrays_in(action_space, joined("actions"))))
    decisions |= {"reward": joined("rewards"), "terminated": joined("terminations").astype(np.int8)}
    # Whole numbers stay whole beside the empty cells.
    whole = {name: "Int64" for name, x in decisions.items() if x.dtype.kind in "iu"}
    taken = pd.DataFrame(decisions, np.flatnonzero(acts)).astype(whole)
    return pd.DataFrame({"episode": np.repeat(np.arange(len(rows)), rows)} | states).join(taken)

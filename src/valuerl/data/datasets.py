"""Minari's datasets."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from valuerl.data import flat
from valuerl.data.log import Log, check_size
from valuerl.errors import UsageError
from valuerl.imports import import_extra
from valuerl.spaces.action_spaces import describe_actions
from valuerl.spaces.described import MASK_KEY, Spaces, Step
from valuerl.spaces.numbers import Misfit
from valuerl.spaces.observations import describe_observations
from valuerl.spaces.origins import with_origin

PREFIX = "minari:"


def open_dataset(name: str) -> Any:
    """By `minari:ID`, or by its folder. Nothing is downloaded."""
    minari = import_extra("minari", "minari")
    try:
        if name.startswith(PREFIX):
            return minari.load_dataset(name.removeprefix(PREFIX))
        return minari.MinariDataset(Path(name, "data") if Path(name, "data").is_dir() else name)
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(f"{name} is no Minari dataset on this machine: {error}") from None


def dataset_log(dataset: Any, spaces: Spaces | None) -> Log:
    name = f"The dataset {dataset.id}"
    check_size(dataset.total_steps, name)
    if not dataset.total_steps:
        raise UsageError(f"{name} has no steps.")
    first = dataset[0]
    has_masks = MASK_KEY in (first.infos or {})
    leaves = describe_observations(dataset.observation_space)
    own = Spaces(leaves, describe_actions(dataset.action_space, has_masks))
    if spaces is None:
        readings = [leaf.given(first.observations, may_be_batch=True)[:9] for leaf in leaves]
        spaces = replace(own, leaves=tuple(map(with_origin, leaves, map(list, readings))))
    elif reason := spaces.mismatch(replace(own, mask_in_observation=spaces.mask_in_observation)):
        raise UsageError(f"{name} doesn't fit this run: {reason}.")
    try:
        episodes = [*_episodes(dataset, spaces)]
    except Misfit as misfit:
        raise UsageError(f"{name} can't be used: {misfit}.") from None
    actions, steps = zip(*episodes, strict=True)
    observations, *others = zip(*steps, strict=True)
    joined: Any = (None if x[0] is None else np.concatenate(x) for x in others)
    observation = tuple(map(np.concatenate, zip(*observations, strict=True)))
    return Log(spaces, np.concatenate(actions), Step(observation, *joined))


def _episodes(dataset: Any, spaces: Spaces) -> Iterator[tuple[np.ndarray, Step]]:
    for episode in filter(len, dataset.iterate_episodes()):
        size = len(episode) + 1
        seen = tuple(leaf.read(episode.observations, may_be_batch=True) for leaf in spaces.leaves)
        first, terminated = np.arange(size) == 0, np.append(False, episode.terminations)
        mask = spaces.observed_mask(seen)
        if spaces.actions.masked:
            mask = episode.infos[MASK_KEY].reshape(size, -1) != 0 if mask is None else mask
            mask = spaces.final_mask(mask, terminated, first[::-1])
        reward = np.append(0, episode.rewards).astype(np.float32)
        steps = Step(seen, mask, reward, terminated, np.zeros(size, bool), first)
        arrays = flat.arrays_in(dataset.action_space, episode.actions)
        parts = [x for _, array in arrays for x in array.reshape(size - 1, -1).T]
        strays = (text for rows, text in flat.outside(spaces.actions, parts) if rows.any())
        if fault := spaces.fault(steps) or next((f"an action is not {x}" for x in strays), None):
            raise Misfit(f"in episode {episode.id}, {fault}")
        action = spaces.blank_action(size)
        action[1:] = flat.as_agents_act(spaces.actions, parts)
        yield action, steps


def check_new(name: str) -> None:
    minari = import_extra("minari", "minari")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(name.removeprefix(PREFIX))
    except (ValueError, TypeError):
        raise UsageError(f"Name a dataset as in {PREFIX}shop/rule-v0, not as {name}.") from None
    if minari.storage.get_dataset_path(name.removeprefix(PREFIX)).exists():
        raise UsageError(f"{name} exists already. Choose another name or version.")


def write_dataset(
    name: str, episodes: Sequence[dict[str, Any]], spaces: tuple[gym.Space, gym.Space], author: str
) -> Path:
    """`episodes` have the fields of Minari's own buffers."""
    minari = import_extra("minari", "minari")
    buffers = [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # Each asks for more of a publisher's details.
        dataset = minari.create_dataset_from_buffers(
            name.removeprefix(PREFIX),
            buffers,
            observation_space=spaces[0],
            action_space=spaces[1],
            algorithm_name=author,
            jpeg_encoding=False,
        )
    return Path(dataset.spec.data_path).parent

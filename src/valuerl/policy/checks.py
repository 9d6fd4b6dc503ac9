"""From what a user gives a policy to checked batches."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from valuerl.arrays import Mask, Observation
from valuerl.errors import UsageError
from valuerl.spaces.described import MASK_KEY, Spaces
from valuerl.spaces.numbers import Misfit, as_numbers


def as_action(spaces: Spaces, action: Any, size: int) -> np.ndarray:
    try:
        action = spaces.terms.action(action) if spaces.terms else action
        return spaces.actions.from_env(spaces.actions.flattened(action, size))
    except Misfit as misfit:
        raise UsageError(f"The {misfit}.") from None


def as_batch(spaces: Spaces, observation: Any) -> tuple[Observation, bool]:
    """The leaves of an observation or a batch of them, and whether it was a single one."""
    leaves = spaces.leaves
    try:
        observation = spaces.terms.row(observation) if spaces.terms else observation
        arrays = [leaf.read(observation, may_be_batch=True) for leaf in leaves]
    except Misfit as misfit:
        is_pair = isinstance(observation, tuple) and len(observation) == 2
        has_own_dict = any(leaf.path[:1] == (1,) and leaf.path[1:] for leaf in leaves)
        if is_pair and isinstance(observation[1], dict) and not has_own_dict:
            raise UsageError(
                "This is the pair (observation, info) that reset returns. Pass only its first "
                "part: observation, info = env.reset()"
            ) from None
        raise UsageError(f"The {misfit}.") from None
    batch = arrays[0].shape[: arrays[0].ndim - len(leaves[0].shape)]
    for i, (leaf, array) in enumerate(zip(leaves, arrays, strict=True)):
        if array.shape != batch + leaf.shape:
            raise UsageError(
                f"The {leaf.name} has shape {array.shape}, and needs {batch + leaf.shape}."
            )
        arrays[i] = array if batch else array[None]
        if fault := leaf.fault(arrays[i]):
            raise UsageError(f"The {fault}.")
    return tuple(arrays), not batch


def as_mask(spaces: Spaces, observation: Any, mask: Any, batch: int | None) -> Mask:
    actions = spaces.choices
    if mask is None and spaces.mask_in_observation:
        mask = observation[MASK_KEY]
        if batch and isinstance(mask, tuple):  # A batch for each part.
            mask = [_row_of(mask, i) for i in range(batch)]
    if batch and isinstance(mask, Mapping):
        mask = [_row_of(mask, i) for i in range(batch)]
    if mask is None:
        if spaces.actions.masked:
            raise UsageError(
                "This policy learned with action masks, and knows nothing of illegal actions. "
                "Pass action_mask, such as info['action_mask'] or env.action_masks()."
            )
        return None
    if actions is None:
        raise UsageError("action_mask needs discrete actions.")
    if batch and len(mask) != batch:
        raise UsageError("action_mask needs one mask for each observation of the batch.")
    try:
        masks = np.stack([actions.flat_mask(row) for row in (mask if batch else [mask])])
    except Misfit as misfit:
        raise UsageError(f"Bad action_mask: {misfit}.") from None
    if not actions.allows_any(masks).all():
        raise UsageError("action_mask leaves no legal action.")
    return masks


def _row_of(masks: Any, row: int) -> Any:
    """Of dicts and tuples that hold a batch for each part."""
    if isinstance(masks, Mapping):
        return {key: _row_of(part, row) for key, part in masks.items()}
    if isinstance(masks, tuple):
        return tuple(_row_of(part, row) for part in masks)
    return None if masks is None else masks[row]


def as_rewards(reward: Any, size: int) -> np.ndarray:
    try:
        rewards = as_numbers(reward, "the reward").astype(float).ravel()
    except Misfit as misfit:
        raise UsageError(f"Bad reward: {misfit}.") from None
    if len(rewards) not in (1, size) or not abs(rewards).max() <= np.finfo(np.float32).max:
        raise UsageError(
            f"The reward must be one finite number for each observation, not {reward}."
        )
    return rewards if len(rewards) == size else rewards.repeat(size)

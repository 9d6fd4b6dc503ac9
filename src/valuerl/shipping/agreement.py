"""Whether an exported model acts as its policy does. No environment is needed to tell."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped

from valuerl.arrays import Observation
from valuerl.networks.scaling import Scaler
from valuerl.policy import Policy
from valuerl.shipping.graph import OUTPUTS, input_names
from valuerl.shipping.nesting import nested
from valuerl.spaces.actions import BoxActions, DiscreteActions
from valuerl.spaces.described import MASK_KEY
from valuerl.spaces.observations import Leaf

BATCH_SIZES = (1, 2, 61)
ROWS = sum(BATCH_SIZES)
TOLERANCE = 1e-4  # Of a row's largest value, or of 1. Float32 sums differ with their order.

Mask = Bool[np.ndarray, "rows flags"] | None


def disagreement(policy: Policy, session: Any) -> str | None:
    """How an ONNX Runtime session's answers differ from the policy's, if they do."""
    rng, spaces = np.random.default_rng(0), policy.spaces
    scaled = zip(spaces.leaves, policy.model.scalers, strict=True)
    arrays = [_probe(leaf, scaler, rng) for leaf, scaler in scaled]
    mask = _probe_mask(spaces.actions, rng) if spaces.actions.masked else None
    if mask is not None and spaces.mask_in_observation:
        _put_mask(spaces.leaves, arrays, mask)
    feed: dict[str, Any] = dict(zip(input_names(spaces), [*arrays, mask], strict=False))
    batches = np.split(np.arange(ROWS), np.cumsum(BATCH_SIZES[:-1]))
    answers = [
        session.run(OUTPUTS, {name: x[rows] for name, x in feed.items()}) for rows in batches
    ]
    action, q = map(np.concatenate, zip(*answers, strict=True))

    observation = nested(spaces.leaves, arrays)
    wanted = policy.act(observation, action_mask=mask)
    if (action.shape, action.dtype) != (wanted.shape, wanted.dtype):
        return f"actions are {action.dtype}{action.shape}, not {wanted.dtype}{wanted.shape}"
    is_box = isinstance(spaces.actions, BoxActions)
    wanted_q = policy.q_values(observation, action if is_box else None)
    if q.shape != wanted_q.shape:
        return f"Q-values have shape {q.shape}, not {wanted_q.shape}"
    error = abs(q - wanted_q).reshape(ROWS, -1)
    if not (error <= _slack(wanted_q)).all():
        return f"Q-values are up to {error.max():.3g} apart"
    stored = tuple(leaf.stored(x) for leaf, x in zip(spaces.leaves, arrays, strict=True))
    good = _near(policy, stored, action) if is_box else _tied(policy, stored, mask, action)
    return None if good.all() else f"{ROWS - good.sum()} of {ROWS} actions are not the policy's"


def _slack(values: Float[np.ndarray, "rows ..."]) -> Float[np.ndarray, "rows 1"]:
    return TOLERANCE * abs(values).reshape(ROWS, -1).max(1, keepdims=True, initial=1)


def _tied(
    policy: Policy, observation: Observation, mask: Mask, action: Shaped[np.ndarray, "rows ..."]
) -> Bool[np.ndarray, " rows"]:
    """Whether each action is legal, and the best one or within rounding of it."""
    model: Any = policy.model
    preferences = np.asarray(model.preferences(model.inputs(observation)))
    legal = True if mask is None else model.legal(mask)
    best = preferences.max(1, keepdims=True, where=legal, initial=-np.inf)
    choices = model.architecture.spaces.actions.env_actions
    taken = (action.reshape(ROWS, 1, -1) == choices.reshape(len(choices), -1)).all(-1)
    return (taken & legal & (preferences >= best - _slack(preferences))).any(1)


def _near(
    policy: Policy, observation: Observation, action: Shaped[np.ndarray, "rows ..."]
) -> Bool[np.ndarray, " rows"]:
    """Whether each action lies between two that are within rounding of the policy's."""
    unit = np.asarray(policy.model.best_action(observation, None))
    low, high = (policy.spaces.actions.to_env(unit + step) for step in (-TOLERANCE, TOLERANCE))
    return ((low <= action) & (action <= high)).reshape(ROWS, -1).all(1)


def _probe(leaf: Leaf, scaler: Scaler | None, rng: np.random.Generator) -> np.ndarray:
    """A batch of this leaf, spread as in training where the model knows how that was."""
    dtype = np.dtype(leaf.dtype)
    values: np.ndarray
    if leaf.kind == "category":
        values = rng.integers(leaf.sizes, size=(ROWS, len(leaf.sizes))) + leaf.starts
    elif leaf.kind == "image" or leaf.scale != 1 or dtype.kind == "b":
        values = rng.random((ROWS, leaf.width), np.float32) * leaf.scale
    else:
        values = rng.standard_normal((ROWS, leaf.width))
        if scaler is not None:
            values = np.asarray(scaler.mean) + values / np.asarray(scaler.gain)
    if dtype.kind != "f":
        values = values.round()
    if leaf.origin:
        return leaf.real(values.reshape(ROWS, *leaf.shape))
    if dtype.kind in "iu":
        values = values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype).reshape(ROWS, *leaf.shape)


def _put_mask(leaves: tuple[Leaf, ...], arrays: list[np.ndarray], mask: np.ndarray) -> None:
    for leaf, array in zip(leaves, arrays, strict=True):
        if leaf.path[0] == MASK_KEY:
            part, mask = np.split(mask, [array[0].size], axis=1)
            array[:] = part.reshape(array.shape)


def _probe_mask(actions: DiscreteActions, rng: np.random.Generator) -> Mask:
    """Random masks that leave each component at least one choice."""
    draws = [rng.random((ROWS, size)) for size in actions.sizes]
    return np.concatenate([x >= x.max(1, keepdims=True) / 2 for x in draws], axis=1)

"""Whether an exported model acts as its policy does. No environment is needed to tell."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from valuerl.agents import memory
from valuerl.arrays import Observation
from valuerl.equations import mask_illegal
from valuerl.networks.scaling import Scaler
from valuerl.policy import Policy
from valuerl.shipping.graph import input_names, takes_mask
from valuerl.spaces.actions import BoxActions, DiscreteActions
from valuerl.spaces.described import Spaces
from valuerl.spaces.numbers import Misfit
from valuerl.spaces.observations import Leaf

BATCH_SIZES = (1, 2, 61)
ROWS = sum(BATCH_SIZES)
TOLERANCE = 1e-4  # Of a row's largest value, or of 1. Float32 sums differ with their order.
FLOAT32 = 2.0**-23
STEPS_WITH_MEMORY = 4

Mask = Bool[np.ndarray, "rows flags"] | None


def disagreement(policy: Policy, session: Any) -> str | None:
    """How an ONNX Runtime session's answers differ from the policy's, if they do."""
    rng, state = np.random.default_rng(0), None
    if policy.has_memory:
        state = memory.empty(policy.model, ROWS)
    for _ in range(STEPS_WITH_MEMORY if policy.has_memory else 1):
        reason, state = _one_step(policy, session, state, rng)
        if reason:
            return reason
    return None


def _one_step(
    policy: Policy, session: Any, state: Any, rng: np.random.Generator
) -> tuple[str | None, Any]:
    """Both sides begin from the session's own `state`, and it gives the next."""
    spaces, model, reward = policy.spaces, policy.model, rng.standard_normal(ROWS, np.float32)
    actions: Any = spaces.actions
    arrays = [
        _probe(leaf, scaler, rng) for leaf, scaler in zip(spaces.leaves, model.scalers, strict=True)
    ]
    mask = _probe_mask(spaces.choices, rng) if actions.masked else None
    if mask is not None and spaces.mask_in_observation:
        _put_mask(spaces, arrays, mask)
    given: list[Any] = [*arrays, *[mask] * takes_mask(spaces), state, reward]
    outputs = _run(session, dict(zip(input_names(policy), given, strict=False)))
    next_state: Any = outputs.pop() if policy.has_memory else None
    *parts, q = outputs

    seen: Any = tuple(leaf.stored(x) for leaf, x in zip(spaces.leaves, arrays, strict=True))
    seen = policy.remember(state, seen, reward) if policy.has_memory else seen
    model, observation = memory.recalled(model, seen)
    best = np.asarray(model.best_action(observation, mask))
    for part, wanted in zip(parts, actions.arrays(actions.to_env(best)), strict=True):
        if (part.shape, part.dtype) != (wanted.shape, wanted.dtype):
            return f"actions are {part.dtype}{part.shape}, not {wanted.dtype}{wanted.shape}", None
    rows = actions.flattened(actions.nest.built(parts) if actions.nest else parts[0], ROWS)
    try:
        taken, is_discrete = actions.from_env(rows), actions.kind == "discrete"
    except Misfit as misfit:
        return f"an {misfit}", None
    wanted_q = np.asarray(model.q_values(model.inputs(observation), *[taken] * (not is_discrete)))
    if q.shape != (shape := (ROWS, *(actions.q_shape if is_discrete else ()))):
        return f"Q-values have shape {q.shape}, not {shape}", None
    error = abs(q.reshape(ROWS, -1) - wanted_q.reshape(ROWS, -1))
    if not (error <= _slack(wanted_q)).all():
        return f"Q-values are up to {error.max():.3g} apart", None
    if not (good := _as_good(model, observation, mask, rows, best)).all():
        return f"{ROWS - good.sum()} of {ROWS} actions are not the policy's", None
    if policy.has_memory:
        # An action that was rounded to a whole number is remembered as it was before that.
        kept = next_state[:, -model.architecture.step_columns[1] :]
        wanted = memory.having_taken(model.architecture, seen, kept)
        if not np.allclose(next_state, wanted, rtol=TOLERANCE, atol=TOLERANCE):
            return f"the next states are up to {abs(next_state - wanted).max():.3g} apart", None
    return None, next_state


def _run(session: Any, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
    batches = np.split(np.arange(ROWS), np.cumsum(BATCH_SIZES[:-1]))
    answers = [session.run(None, {name: x[rows] for name, x in feed.items()}) for rows in batches]
    return list(map(np.concatenate, zip(*answers, strict=True)))


def _slack(values: Float[np.ndarray, "rows ..."]) -> Float[np.ndarray, "rows 1"]:
    return TOLERANCE * abs(values).reshape(ROWS, -1).max(1, keepdims=True, initial=1)


def _as_good(
    model: Any, observation: Observation, mask: Mask, rows: np.ndarray, best: np.ndarray
) -> Bool[np.ndarray, " rows"]:
    """Whether each action is the policy's, but for rounding."""
    actions = model.architecture.spaces.actions
    if actions.kind == "box":
        return _near(actions, rows, best)
    preferences = np.asarray(model.preferences(model.inputs(observation)))
    if actions.kind == "discrete":
        return _tied(actions, preferences, mask, actions.from_env(rows))
    (index, _), (own, amounts) = actions.split(actions.from_env(rows)), actions.split(best)
    # Another choice that ties has other amounts too.
    differs = (index != own).reshape(ROWS, -1).any(1)
    near = _near(actions.amounts, rows[:, -actions.amounts.size :], amounts)
    return _tied(actions.choices, preferences, mask, index) & (near | differs)


def _tied(
    actions: DiscreteActions, preferences: np.ndarray, mask: Mask, index: np.ndarray
) -> Bool[np.ndarray, " rows"]:
    """Whether each action is legal, and the best one or within rounding of it."""
    legal = mask_illegal(preferences, actions.legal(mask))
    shortfall = legal.max(-1) - np.take_along_axis(legal, index[..., None], -1)[..., 0]
    return (shortfall.reshape(ROWS, -1) <= _slack(preferences)).all(1)


def _near(actions: BoxActions, rows: np.ndarray, unit: np.ndarray) -> Bool[np.ndarray, " rows"]:
    """Whether each action lies between two that are within rounding of the policy's."""
    low, high = (actions.to_env(unit + step).reshape(ROWS, -1) for step in (-TOLERANCE, TOLERANCE))
    if actions.dtype == "float64":  # The Boxes of a nest may be narrower than its rows.
        low, high = low - FLOAT32 * abs(low), high + FLOAT32 * abs(high)
    return ((low <= rows) & (rows <= high)).all(1)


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


def _put_mask(spaces: Spaces, arrays: list[np.ndarray], mask: np.ndarray) -> None:
    for i in spaces.mask_leaves:
        part, mask = np.split(mask, [arrays[i][0].size], axis=1)
        arrays[i][:] = part.reshape(arrays[i].shape)


def _probe_mask(actions: DiscreteActions, rng: np.random.Generator) -> Mask:
    """Random masks that leave each part at least one choice."""
    draws = [rng.random((ROWS, size)) for size in actions.sizes]
    return np.concatenate([x >= x.max(1, keepdims=True) / 2 for x in draws], axis=1)

"""How an agent explores. Factored actions have an axis of parts before that of the choices."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from valuerl.arrays import Array
from valuerl.spaces.actions import Actions, BoxActions, MixedActions


def aligned(x: Any, p: Float[Array, "batch *parts actions"]) -> Any:
    """A number for each row, or for each of its parts, as one for all their choices."""
    return x[..., None] if p.ndim == 3 and np.ndim(x) == 2 else x


def greedy(q: Float[Array, "*batch actions"]) -> Float[Array, "*batch actions"]:
    choices = np.arange(q.shape[-1]).reshape(*[1] * (q.ndim - 1), -1)
    return (q.argmax(-1)[..., None] == choices).astype(q.dtype)


def with_random_actions(
    p: Float[Array, "batch *parts actions"],
    epsilon: Float[Array, "batch 1"] | float,
    legal: Bool[Array, "#batch *parts actions"] | None,
) -> Float[Array, "batch *parts actions"]:
    """With probability ε, a uniformly random legal action in place of one from p."""
    uniform = 1 / p.shape[-1] if legal is None else legal / legal.sum(-1, keepdims=True)
    epsilon = aligned(epsilon, p)
    return (1 - epsilon) * p + epsilon * uniform


def at_random(
    actions: Actions, mask: Bool[Array, "batch flags"] | None, count: int, rng: np.random.Generator
) -> Shaped[Array, "batch ..."]:
    """Uniform among the legal actions, or within the Box."""
    if isinstance(actions, BoxActions):
        return rng.uniform(-1, 1, (count, actions.size)).astype(np.float32)
    if isinstance(actions, MixedActions):
        each = (at_random(part, mask, count, rng) for part in (actions.choices, actions.amounts))
        return actions.joined(*each)
    p = with_random_actions(
        actions.arranged(np.zeros((count, actions.size))), 1.0, actions.legal(mask)
    )
    return draw(p, rng.random((count, actions.indices)))


def draw(
    p: Float[Array, "batch *parts actions"], uniform: Float[Array, "batch n"]
) -> Int[Array, "batch ..."]:
    """Sample by the inverse distribution function. Rounding never picks a zero probability."""
    xp = p.__array_namespace__()
    cumulative = xp.where(p > 0, p.cumsum(-1), -1)
    return (cumulative >= (1 - aligned(uniform, p)) * cumulative.max(-1, keepdims=True)).argmax(-1)

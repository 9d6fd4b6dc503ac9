"""How an agent explores."""

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from valuerl.arrays import Array
from valuerl.spaces.actions import Actions, BoxActions


def greedy(q: Float[Array, "batch actions"]) -> Float[Array, "batch actions"]:
    xp = q.__array_namespace__()
    return (xp.arange(q.shape[-1])[None] == q.argmax(-1)[:, None]).astype(q.dtype)


def with_random_actions(
    p: Float[Array, "batch actions"],
    epsilon: Float[Array, "batch 1"] | float,
    legal: Bool[Array, "batch actions"] | None,
) -> Float[Array, "batch actions"]:
    """With probability ε, a uniformly random legal action in place of one from p."""
    uniform = 1 / p.shape[-1] if legal is None else legal / legal.sum(-1, keepdims=True)
    return (1 - epsilon) * p + epsilon * uniform


def at_random(
    actions: Actions, mask: Bool[Array, "batch flags"] | None, count: int, rng: np.random.Generator
) -> Shaped[Array, "batch ..."]:
    """Uniform among the legal actions, or within the Box."""
    if isinstance(actions, BoxActions):
        return rng.uniform(-1, 1, (count, actions.size)).astype(np.float32)
    p = with_random_actions(np.zeros((count, actions.size)), 1.0, actions.legal(mask))
    return draw(p, rng.random((count, 1)))


def draw(
    p: Float[Array, "batch actions"], uniform: Float[Array, "batch 1"]
) -> Int[Array, " batch"]:
    """Sample by the inverse distribution function. Rounding never picks a zero probability."""
    xp = p.__array_namespace__()
    cumulative = xp.where(p > 0, p.cumsum(-1), -1)
    return (cumulative >= (1 - uniform) * cumulative.max(-1, keepdims=True)).argmax(-1)

"""The papers' equations. Actions lie along the last axis of each array."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from valuerl.arrays import Array

# Loses every max and has probability 0 in every softmax. Finite, so that 0 × it is 0, not NaN.
ILLEGAL = -1e20


def linear(
    start: float, end: float, duration: int, steps: Float[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    """From start to end over the duration, and level after it."""
    done = np.minimum(steps / duration, 1) if duration else np.ones(len(steps))
    return (start * (1 - done) + end * done).astype(np.float32)


def mask_illegal(
    q: Float[Array, "*batch actions"], legal: Bool[Array, "..."] | None
) -> Float[Array, "*batch actions"]:
    return q if legal is None else q.__array_namespace__().where(legal, q, ILLEGAL)


def logsumexp(x: Float[Array, "*batch actions"]) -> Float[Array, "*batch"]:
    xp = x.__array_namespace__()
    peak = x.max(-1)
    return peak + xp.log(xp.exp(x - peak[..., None]).sum(-1))


def log_softmax(x: Float[Array, "*batch actions"]) -> Float[Array, "*batch actions"]:
    x = x - x.max(-1, keepdims=True)  # Keeps the precision when Q/α is large.
    return x - logsumexp(x)[..., None]


def softmax(x: Float[Array, "*batch actions"]) -> Float[Array, "*batch actions"]:
    weights = x.__array_namespace__().exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def entropy(p: Float[Array, "*batch actions"]) -> Float[Array, "*batch"]:
    xp = p.__array_namespace__()
    return -(p * xp.log(xp.where(p > 0, p, 1))).sum(-1)


def kl_divergence(
    p_logits: Float[Array, "*#batch actions"], q_logits: Float[Array, "*#batch actions"]
) -> Float[Array, "*batch"]:
    """KL(p ‖ q) = Σₐ p(a) (log p(a) − log q(a))"""
    return (softmax(p_logits) * (log_softmax(p_logits) - log_softmax(q_logits))).sum(-1)


def soft_value(q: Float[Array, "*batch actions"], alpha: float) -> Float[Array, "*batch"]:
    """V = α log Σₐ exp(Q(a) / α)"""
    return alpha * logsumexp(q / alpha)


def double_value(
    chooser: Float[Array, "*batch actions"], judge: Float[Array, "*batch actions"]
) -> Float[Array, "*batch"]:
    """V = judge(argmaxₐ chooser(a))"""
    xp = judge.__array_namespace__()
    chosen = xp.arange(judge.shape[-1]) == chooser.argmax(-1)[..., None]
    return xp.where(chosen, judge, 0).sum(-1)


def policy_value(
    logits: Float[Array, "*batch actions"],
    q: Float[Array, "*batch actions"],
    alpha: Float[Array, ""] | float,
) -> Float[Array, "*batch"]:
    """V = Σₐ π(a) (Q(a) − α log π(a)). Discrete SAC's policy loss is its negative."""
    return (softmax(logits) * (q - alpha * log_softmax(logits))).sum(-1)


def traced_returns(
    reward: Float[Array, "time batch"],
    discount: Float[Array, "time batch"],
    value: Float[Array, "time+1 batch"],
    trace: Float[Array, "time batch"],
) -> Float[Array, "time batch"]:
    """Gₜ = rₜ + dₜ (V(sₜ₊₁) + cₜ₊₁ (Gₜ₊₁ − V(sₜ₊₁)))"""

    def back(correction: Array, step: tuple[Array, ...]) -> tuple[Array, Array]:
        r, d, c, v, next_v = step
        g = r + d * (next_v + correction)
        return c * (g - v), g

    steps = reward, discount, trace, value[:-1], value[1:]
    return jax.lax.scan(back, 0 * value[0], steps, reverse=True)[1]


def narrowed(q: Float[Array, "*batch actions"], share: float) -> Float[Array, "*batch actions"]:
    """Undoes advantage learning, which widens each gap to the best action by 1 / (1 − share)."""
    return q + share * (q.max(-1, keepdims=True) - q) if share else q


def munchausen_bonus(
    q_taken: Float[Array, "*batch"], value: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """α log π(a|s) = Q(s,a) − V(s), clipped to [−1, 0]"""
    return (q_taken - value).clip(-1, 0)


def squashed_gaussian(
    mean: Float[Array, "*batch size"],
    log_std: Float[Array, "*batch size"],
    noise: Float[Array, "*batch size"],
) -> tuple[Float[Array, "*batch size"], Float[Array, "*batch"]]:
    """The action tanh(μ + σ·noise), and its log-density."""
    xp = mean.__array_namespace__()
    raw = mean + xp.exp(log_std) * noise
    log_gaussian = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std
    # log(1 − tanh²), in a form that stays finite where tanh rounds to ±1.
    log_slope = 2 * (math.log(2) - xp.logaddexp(raw, -raw))
    return xp.tanh(raw), (log_gaussian - log_slope).sum(-1)


def huber(error: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
    size = abs(error)
    return error.__array_namespace__().where(size < 1, error**2 / 2, size - 0.5)


def midpoints(count: int) -> Float[np.ndarray, " count"]:
    """τᵢ = (i + ½) / count"""
    return (np.arange(count, dtype=np.float32) + 0.5) / count


def quantile_loss(
    quantiles: Float[Array, " n"],
    tau: Float[Array, " n"],
    targets: Float[Array, " m"],
    weights: Float[Array, " m"] | None = None,
) -> Float[Array, ""]:
    """Σᵢ Σⱼ wⱼ |τᵢ − [δᵢⱼ < 0]| huber(δᵢⱼ), with δᵢⱼ = targetⱼ − quantileᵢ and by default wⱼ = 1/m

    One target at a time, and with its slope by hand: on a CPU, all pairs at once are 30× slower.
    """
    fixed, targets = jax.lax.stop_gradient((quantiles, targets))

    def add(sums: tuple[Array, Array], target: tuple[Array, Array]) -> tuple[Any, None]:
        error = target[0] - fixed
        weight = target[1] * jnp.where(error < 0, 1 - tau, tau)
        return (sums[0] + weight * huber(error), sums[1] - weight * error.clip(-1, 1)), None

    weights = jnp.full(len(targets), 1 / len(targets)) if weights is None else weights
    (losses, slopes), _ = jax.lax.scan(add, (0 * fixed, 0 * fixed), (targets, weights))
    return (losses + slopes * (quantiles - fixed)).sum()


def truncation_weights(values: Float[Array, " n"], dropped: int) -> Float[Array, " n"]:
    """0 for the highest values, and equal shares of 1 for the rest."""
    _, highest = jax.lax.top_k(values, dropped)
    return (highest[:, None] != np.arange(len(values))[None]).all(0) / (len(values) - dropped)


def project(
    points: Float[Array, " m"], masses: Float[Array, " m"], support: Float[Array, " n"]
) -> Float[Array, " n"]:
    """Share each point's mass between the two nearest atoms, which keeps its mean."""
    xp = points.__array_namespace__()
    # How far each point has come across each gap between atoms, from 0 to 1.
    passed = (points[None, :] - support[:-1, None]) / (support[1:] - support[:-1])[:, None]
    beyond = xp.concatenate([masses.sum()[None], passed.clip(0, 1) @ masses, xp.zeros(1, "f4")])
    return beyond[:-1] - beyond[1:]

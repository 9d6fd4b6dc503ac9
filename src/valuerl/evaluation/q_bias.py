"""How far the Q-values are from the returns that really followed."""

import numpy as np
from jaxtyping import Float

Series = Float[np.ndarray, " steps"]


def q_errors(
    q: Series, rewards: Series, bonuses: Series, gamma: float, tail: float | None
) -> tuple[Series, Series]:
    """Q(sₜ,aₜ) − (rₜ + Σₖ≥₁ γᵏ (rₜ₊ₖ + bonusₜ₊ₖ)), and the share of each return that was seen.

    A soft agent's bonus is α H(π(·|s)). Where an episode was cut, the agent's own value, `tail`,
    stands for the rest. An offset in Q then shows in each error only by the share that was seen,
    so the sum of the errors over the sum of the shares recovers it.
    """
    returns, following = [], tail or 0.0
    for reward, bonus in zip(rewards[::-1].tolist(), bonuses[::-1].tolist(), strict=True):
        returns.append(reward + gamma * following)
        following = returns[-1] + bonus
    unseen = np.zeros(len(q)) if tail is None else gamma ** np.arange(len(q), 0.0, -1)
    return np.where(unseen < 1, q - returns[::-1], 0), 1 - unseen

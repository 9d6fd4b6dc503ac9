"""How far the Q-values are from the returns that really followed."""

import numpy as np
from jaxtyping import Float

UNSEEN_WEIGHT = 0.01
Series = Float[np.ndarray, " steps"]


def q_errors(
    q: Series, rewards: Series, bonuses: Series, gamma: float, terminated: bool
) -> Float[np.ndarray, " used"]:
    """Q(sₜ,aₜ) − (rₜ + Σₖ≥₁ γᵏ (rₜ₊ₖ + bonusₜ₊ₖ)), where a soft agent's bonus is α H(π(·|s)).

    If the episode was cut, the steps whose unseen tail weighs more than 1% are left out.
    """
    returns, following = [], 0.0
    for reward, bonus in zip(rewards[::-1].tolist(), bonuses[::-1].tolist(), strict=True):
        returns.append(reward + gamma * following)
        following = returns[-1] + bonus
    errors = q - returns[::-1]
    return errors if terminated else errors[gamma ** np.arange(len(q), 0, -1) <= UNSEEN_WEIGHT]

"""A custom rule. From this folder: valuerl train CartPole-v1 --algo mellowmax:Mellowmax"""

import jax.numpy as jnp
from jax.nn import logsumexp

import valuerl


class Mellowmax(valuerl.Rule):
    omega: float = 5.0  # Large is DQN's max; small is the mean over actions.
    shrink: float = 0.0  # Weight of a penalty on the Q-value of the action taken.

    def value(self, q: valuerl.Values):
        return (logsumexp(self.omega * q.target) - jnp.log(q.legal.sum())) / self.omega

    def extra_loss(self, q: valuerl.Values, action):
        return self.shrink * q.online[action] ** 2

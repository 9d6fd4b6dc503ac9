"""Algorithms, networks and optimisers, as users would write them."""

import jax
import jax.numpy as jnp
import optax

import valuerl
from valuerl.agents.learning import Losses, of_action
from valuerl.agents.models import Acted
from valuerl.agents.q_learning import QModel
from valuerl.agents.rules import DoubleDQN


def equinox_encoder(observation_space, key):
    import equinox as eqx

    return eqx.nn.MLP(observation_space.shape[0], 8, 8, 1, activation=jax.nn.tanh, key=key)


def nnx_encoder(observation_space, key):
    from flax import nnx

    class Fourier(nnx.Module):
        """It has a constant drawn from the key, a layer used twice, and dropout."""

        def __init__(self, rngs):
            self.waves = nnx.Variable(jax.random.normal(key, (*observation_space.shape, 8)))
            self.first = self.again = nnx.Linear(8, 8, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, observation):
            return self.again(self.dropout(self.first(jnp.sin(observation @ self.waves[...]))))

    return Fourier(nnx.Rngs(key))


def decaying(learning_rate):
    return optax.adamw(learning_rate, weight_decay=0.1)


class FromScratch(valuerl.Algorithm):
    """Q-learning that acts at random."""

    learns = QModel

    def act(self, model, observation, mask, how):
        legal = jnp.ones((len(how.noise), self.spaces.actions.size), bool) if mask is None else mask
        return Acted(jax.random.categorical(how.key, jnp.log(legal)))

    def loss(self, state, batch, now):
        model = state.model
        q = jax.vmap(of_action)(model.critics[0](model.inputs(batch.observation)), batch.action)
        after = state.targets[0](model.inputs(batch.next_observation))
        best = after.max(-1, where=batch.next_mask, initial=-jnp.inf)
        error = batch.reward + batch.discount * best - q
        return Losses(error**2, q, figures={"two": 2.0, "number": now.number})


class Counting(DoubleDQN):
    """Takes action 1 at each episode's third step, and at no other."""

    def carried(self):
        return {"time": jnp.zeros((), int)}

    def act(self, model, observation, mask, how):
        time = how.carried["time"]
        return Acted((time == 2).astype(int), carried={"time": time + 1})

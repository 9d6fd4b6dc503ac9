"""Mutual DDQN's two ideas, carried to an actor-critic.

The critics bootstrap from their mean, and each is drawn to the others' softmax over actions. A Box
has no list of actions, so the softmax is over some that the policy samples.

valuerl train Pendulum-v1 --algo mutual_sac:MutualSAC --steps 20000
"""

import jax
import jax.numpy as jnp

from valuerl.agents.sac import SAC, GaussianActorCritic
from valuerl.equations import kl_divergence
from valuerl.networks.pytree import pytree


@pytree
class MeanOfCritics(GaussianActorCritic):
    def combined(self, values):
        return sum(values) / len(values)


class MutualSAC(SAC):
    kl_weight: float = 1.0
    samples: int = 4

    learns = MeanOfCritics

    def faults(self):
        yield from super().faults()
        if self.critics < 2:
            yield "MutualSAC needs 2 or more critics."

    def loss(self, state, batch, now):
        model, inputs = state.model, state.model.inputs(batch.observation)

        def judged(noise):
            action = jax.lax.stop_gradient(model.sample(inputs, noise)[0])
            return jnp.stack([model.judged_by(c, inputs, action).centred for c in model.critics])

        noise = jax.random.normal(now.key, (self.samples, *batch.action.shape))
        q = jax.vmap(judged, out_axes=2)(noise) / model.scale  # [critics, batch, samples]
        pairs = kl_divergence(jax.lax.stop_gradient(q)[:, None], q[None])  # 0 for a critic itself.
        kl = pairs.sum((0, 1)) / (self.critics - 1)
        losses = super().loss(state, batch, now)
        return losses._replace(other=losses.other + self.kl_weight * kl, figures={"kl": kl.mean()})

"""AWAC (Nair et al.): the actor imitates logged actions, the more the better the critics rate them.

The critics, their λ-returns and the actor's running mean are those of `lambda-ac`.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Float

from valuerl.agents.algorithm import Condition
from valuerl.agents.lambda_ac import LambdaActorCritic
from valuerl.agents.learning import Now, PerSample, of_parts
from valuerl.agents.mixed_ac import MixedActorCritic
from valuerl.arrays import Array
from valuerl.equations import log_softmax, mask_illegal
from valuerl.networks.network import Network
from valuerl.settings.schema import Weight, setting

HEAVIEST = 3.0  # The log of the largest weight.


class AWAC(LambdaActorCritic):
    sharpness: Weight = setting(
        1.1, "Favours better logged actions, per deviation of the advantage. 0 only imitates."
    )
    pull: Weight = setting(0.2, "Also moves the actor up the critics' slope; 0 for none.")

    defaults: ClassVar = {
        "gamma": 0.997,
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "learning_rate_decay": 0.05,
        "actor_rate": 1.0,
        "tau": 0.2,
        "trace_tolerance": 3.0,
        "bold": False,
        "forecast": 0.0,
        "damp_spikes": False,
    }

    def conditions(self) -> Iterator[Condition]:
        yield "leap target_entropy", False, "to actors that follow the critics' gradient"
        yield from super().conditions()

    def advantage(self, model: Any, critic: Network, batch: Any) -> PerSample:
        """A = Q(s, a) − Q(s, π(s))"""
        actor = model.exploring()
        own = actor.situation(batch.observation, batch.mask)
        chosen = model.judged_by(critic, own, jnp.tanh(actor.mean(own))).centred
        logged = model.decision(batch.observation, batch.action)
        return (model.judged_by(critic, *logged).centred - chosen) / model.scale

    def weights(self, advantage: PerSample, batch: Any) -> PerSample:
        """In proportion to exp(sharpness · A / its deviation), with a sum of 1."""
        deviation = jnp.sqrt((batch.weight * advantage**2).mean()) + 1e-6
        weight = batch.weight * jnp.exp((self.sharpness * advantage / deviation).clip(max=HEAVIEST))
        return stop_gradient(weight / weight.sum().clip(1e-30))

    def actor_loss(self, model: Any, critic: Network, batch: Any, now: Now) -> tuple[Array, Array]:
        """Σ w ‖π(s) − a‖² − pull · Q(s, π(s)). An entropy that is on target keeps α still."""
        inputs, amounts = model.decision(batch.observation, batch.action)
        advantage = self.advantage(model, critic, batch)
        miss = ((jnp.tanh(model.exploring().mean(inputs)) - amounts) ** 2).mean(-1)
        loss = self.weights(advantage, batch) @ miss + self.pull * (batch.weight * advantage).mean()
        return loss, jnp.asarray(self.target_entropy)


class MixedAWAC(AWAC, MixedActorCritic):
    """For choices beside amounts. The chooser imitates with the same weights."""

    def chooser_loss(self, model: Any, batch: Any, now: Now) -> Float[Array, ""]:
        """−Σ w log π(k|s)"""
        logits = model.preferences(model.inputs(batch.observation))
        log_chances = log_softmax(mask_illegal(logits, model.actions.choices.legal(None)))
        weights = self.weights(self.advantage(model, self.guide(model, now), batch), batch)
        return -weights @ of_parts(log_chances, model.actions.split(batch.action)[0])

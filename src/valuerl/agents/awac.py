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
from valuerl.agents.models import Actions
from valuerl.arrays import Array
from valuerl.equations import log_softmax, mask_illegal
from valuerl.networks.inputs import Inputs
from valuerl.networks.network import Network
from valuerl.settings.schema import Weight, setting

HEAVIEST = 3.0  # The log of the largest weight.


class AWAC(LambdaActorCritic):
    sharpness: Weight = setting(
        2.0, "Favours better logged actions, per deviation of the advantage. 0 only imitates."
    )
    pull: Weight = setting(0.0, "x")

    defaults: ClassVar = {"actor_rate": 1.0, "damp_spikes": False, "favor_recent": False}

    def conditions(self) -> Iterator[Condition]:
        yield "leap target_entropy", False, "to actors that follow the critics' gradient"
        yield from super().conditions()

    def logged(self, model: Any, batch: Any) -> tuple[Inputs, Actions]:
        """What was known when the log's amounts were chosen, and those."""
        return model.inputs(batch.observation), batch.action

    def advantage(self, model: Any, critic: Network, batch: Any) -> tuple[PerSample, Array]:
        """(Q(s, a) − Q(s, π(s))) over its deviation, and that."""
        actor = model.exploring()
        own = actor.situation(batch.observation, batch.mask)
        chosen = model.judged_by(critic, own, jnp.tanh(actor.mean(own))).centred
        advantage = model.judged_by(critic, *self.logged(model, batch)).centred - chosen
        deviation = jnp.sqrt((batch.weight * advantage**2).mean()) + 1e-6 * model.scale
        return advantage / stop_gradient(deviation), deviation

    def weights(self, advantage: PerSample, batch: Any) -> PerSample:
        """In proportion to exp(sharpness · A), with a sum of 1."""
        weight = batch.weight * jnp.exp((self.sharpness * advantage).clip(max=HEAVIEST))
        return stop_gradient(weight / weight.sum().clip(1e-30))

    def actor_loss(self, model: Any, critic: Network, batch: Any, now: Now) -> tuple[Array, Array]:
        """Σ w ‖π(s) − a‖². The entropy is given as on target, which keeps α still."""
        inputs, amounts = self.logged(model, batch)
        advantage, _ = self.advantage(model, critic, batch)
        miss = ((jnp.tanh(model.exploring().mean(inputs)) - amounts) ** 2).mean(-1)
        loss = self.weights(advantage, batch) @ miss
        if self.pull:
            loss += self.pull * (batch.weight * advantage).mean() * stop_gradient(miss.mean())
        return loss, jnp.asarray(self.target_entropy)


class MixedAWAC(AWAC, MixedActorCritic):
    """For choices beside amounts. The chooser imitates with the same weights."""

    def logged(self, model: Any, batch: Any) -> tuple[Inputs, Actions]:
        index, amounts = model.actions.split(batch.action)
        return model.given(model.inputs(batch.observation), index), amounts

    def chooser_loss(self, model: Any, batch: Any, now: Now) -> Float[Array, ""]:
        """−Σ w log π(k|s)"""
        logits = model.preferences(model.inputs(batch.observation))
        log_chances = log_softmax(mask_illegal(logits, model.actions.choices.legal(None)))
        weights = self.weights(self.advantage(model, self.guide(model, now), batch)[0], batch)
        return -weights @ of_parts(log_chances, model.actions.split(batch.action)[0])

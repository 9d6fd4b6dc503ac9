"""Soft Actor-Critic, for discrete actions and for a Box."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Float

from valuerl.agents.agent import Acted, Agent, Exploration, Losses, act_discretely, of_action
from valuerl.agents.models import DiscreteActorCritic, GaussianActorCritic, Mask, Model, lowest
from valuerl.arrays import Array, Observation
from valuerl.equations import entropy, mask_illegal, policy_value, softmax
from valuerl.networks.heads import td_loss
from valuerl.networks.network import Network
from valuerl.replay.ring import Batch

PerSample = Float[Array, " batch"]


@dataclass(frozen=True)
class ActorCritic(Agent):
    @property
    def initial_alpha(self) -> float:
        return self.settings.alpha_start if self.settings.alpha == "auto" else self.settings.alpha

    def _total(
        self,
        model: Model,
        batch: Batch,
        weights: PerSample,
        *,
        taken: list[PerSample],
        next_value: PerSample,
        value: PerSample,
        excess_entropy: PerSample,
    ) -> Losses:
        """Critics regress on r + d · V(s′), the actor maximises V(s), α steers the entropy."""
        target = stop_gradient(batch.reward + batch.discount * next_value)
        q = jnp.stack(taken)
        errors = target[None] - q
        loss = td_loss(errors, self.settings.loss).sum(0)
        steering = -value
        if self.settings.alpha == "auto":
            steering += model.log_alpha * stop_gradient(excess_entropy)
        # Trains by both, and reports the critics' loss, which is the one that says how well Q fits.
        loss += steering - stop_gradient(steering)
        return Losses((weights * loss).mean(), q.mean(), abs(errors).mean(0))


@dataclass(frozen=True)
class DiscreteSAC(ActorCritic):
    def act(
        self, model: DiscreteActorCritic, observation: Observation, mask: Mask, how: Exploration
    ) -> Acted:
        return act_discretely(model, observation, mask, how, boltzmann=True)

    def loss(
        self,
        model: DiscreteActorCritic,
        targets: tuple[Network, ...],
        batch: Batch,
        weights: PerSample,
        noise: Float[Array, " n"],
    ) -> Losses:
        alpha, legal = stop_gradient(model.alpha), model.legal(batch.mask)
        now, after = model.inputs(batch.observation), model.inputs(batch.next_observation)
        logits = mask_illegal(model.actor(now), legal)
        next_logits = mask_illegal(model.actor(after), model.legal(batch.next_mask))
        q = [critic(now) for critic in model.critics]
        next_q = replace(model, critics=targets).q_values(after)

        wanted: Array = self.settings.target_entropy
        if legal is not None:  # Fewer actions allow less entropy, and α would run away.
            wanted *= jnp.log(legal.sum(-1)) / math.log(max(2, legal.shape[-1]))
        return self._total(
            model,
            batch,
            weights,
            taken=[jax.vmap(of_action)(values, batch.action) for values in q],
            next_value=policy_value(next_logits, next_q, alpha),
            value=policy_value(logits, stop_gradient(lowest(q)), alpha),
            excess_entropy=entropy(softmax(logits)) - wanted,
        )


@dataclass(frozen=True)
class SAC(ActorCritic):
    def learning_noise_size(self, model: Model) -> int:
        return 2 * self.settings.batch_size * self.architecture.spaces.actions.size

    def act(
        self, model: GaussianActorCritic, observation: Observation, mask: Mask, how: Exploration
    ) -> Acted:
        action, log_density = model.sample(model.inputs(observation), how.noise)
        warming_up = how.epsilon == 1
        uniform = jax.lax.erf(how.noise / math.sqrt(2))
        return Acted(
            jnp.where(warming_up, uniform, action),
            jnp.where(warming_up[:, 0], action.shape[1] * math.log(2), -log_density),
            jnp.zeros(len(action), bool),
        )

    def loss(
        self,
        model: GaussianActorCritic,
        targets: tuple[Network, ...],
        batch: Batch,
        weights: PerSample,
        noise: Float[Array, " n"],
    ) -> Losses:
        frozen = stop_gradient(model)
        now, after = model.inputs(batch.observation), model.inputs(batch.next_observation)
        noise, next_noise = noise.reshape(2, *batch.action.shape)
        action, log_density = model.sample(now, noise)
        next_action, next_log_density = frozen.sample(after, next_noise)
        next_q = replace(frozen, critics=targets).q_values(after, next_action)
        return self._total(
            model,
            batch,
            weights,
            taken=[critic(now, batch.action)[:, 0] for critic in model.critics],
            next_value=next_q - frozen.alpha * next_log_density,
            value=frozen.q_values(now, action) - frozen.alpha * log_density,
            excess_entropy=-log_density - self.settings.target_entropy,
        )

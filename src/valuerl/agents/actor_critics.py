"""Soft Actor-Critic, for discrete actions and for a Box."""

import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Float

from valuerl.agents.agent import (
    Acted,
    Agent,
    AgentState,
    Appraisal,
    Exploration,
    Lesson,
    Losses,
    act_discretely,
    of_action,
    steps_left_loss,
)
from valuerl.agents.models import (
    DiscreteActorCritic,
    GaussianActorCritic,
    Mask,
    Model,
    Valuation,
    lowest,
)
from valuerl.arrays import Array, Observation
from valuerl.equations import entropy, huber, mask_illegal, policy_value, softmax
from valuerl.networks.heads import td_loss
from valuerl.networks.network import Network
from valuerl.replay.ring import Batch

PerSample = Float[Array, " batch"]


@dataclass(frozen=True)
class ActorCritic(Agent):
    @property
    def initial_alpha(self) -> float:
        return self.settings.alpha_start if self.settings.alpha == "auto" else self.settings.alpha

    @property
    def fixed_alpha(self) -> float:
        return 0.0 if self.settings.alpha == "auto" else self.settings.alpha

    def _total(
        self,
        model: Model,
        batch: Batch | Lesson,
        weights: PerSample,
        *,
        taken: list[Valuation],
        target: PerSample,
        value: PerSample,
        excess_entropy: PerSample,
    ) -> Losses:
        """Critics regress on the target, the actor maximises V(s), α steers the entropy."""
        errors = stop_gradient(target)[None] - jnp.stack([one.centred for one in taken])
        steering = -value / stop_gradient(model.scale)
        steering += sum(steps_left_loss(model, one, batch) for one in taken)
        if self.settings.alpha == "auto":
            steering += model.log_alpha * stop_gradient(excess_entropy)
        loss = td_loss(errors, self.settings.loss).sum(0) + self.unreported(model, steering)
        q = model.uncentred(taken[0]._replace(centred=target - errors.mean(0)))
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
        batch: Batch | Lesson,
        weights: PerSample,
        noise: Float[Array, " n"],
    ) -> Losses:
        assert isinstance(batch, Batch), "Discrete SAC takes no trace."
        alpha, legal = stop_gradient(model.alpha), model.legal(batch.mask)
        now, after = model.inputs(batch.observation), model.inputs(batch.next_observation)
        logits = mask_illegal(model.actor(now), legal)
        next_logits = mask_illegal(model.actor(after), model.legal(batch.next_mask))
        q = [model.estimate(critic, now).centred for critic in model.critics]
        next_q = replace(model, critics=targets).q_values(after)

        wanted: Array = self.settings.target_entropy
        if legal is not None:  # Fewer actions allow less entropy, and α would run away.
            wanted *= jnp.log(legal.sum(-1)) / math.log(max(2, legal.shape[-1]))
        return self._total(
            model,
            batch,
            weights,
            taken=[Valuation(jax.vmap(of_action)(values, batch.action), None) for values in q],
            target=batch.reward + batch.discount * policy_value(next_logits, next_q, alpha),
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
        batch: Batch | Lesson,
        weights: PerSample,
        noise: Float[Array, " n"],
    ) -> Losses:
        frozen, now = stop_gradient(model), model.inputs(batch.observation)
        noise, next_noise = noise.reshape(2, *batch.action.shape)
        action, log_density = model.sample(now, noise)
        if isinstance(batch, Lesson):
            target = batch.target.centred
        else:
            after = model.inputs(batch.next_observation)
            next_action, next_log_density = frozen.sample(after, next_noise)
            next_q = replace(frozen, critics=targets).values(after, next_action).centred
            target = batch.reward + batch.discount * (next_q - frozen.alpha * next_log_density)
        q = frozen.values(now, action).centred
        value = q - frozen.alpha * log_density
        if self.settings.leap:
            # A gradient can't cross a plateau, so the mean is also drawn to any better random try.
            advantage = stop_gradient(frozen.values(now, jnp.tanh(next_noise)).centred - q)
            distance = huber(model.mean(now) - next_noise).mean(-1)
            value -= self.settings.leap * advantage.clip(0) * distance
        return self._total(
            model,
            batch,
            weights,
            taken=[model.judged_by(critic, now, batch.action) for critic in model.critics],
            target=target,
            value=value,
            excess_entropy=-log_density - self.settings.target_entropy,
        )

    def appraise(
        self, state: AgentState, observation: Observation, mask: Mask, action: Array, noise: Array
    ) -> Appraisal:
        judge: Any = replace(state.model, critics=state.targets)
        inputs = judge.inputs(observation)
        # An update with a lesson leaves the second half of its noise unused.
        own, log_density = judge.sample(inputs, jnp.resize(jnp.split(noise, 2, 1)[1], action.shape))
        chosen, steps_left = judge.values(inputs, own)
        value = Valuation(chosen - judge.alpha * log_density, steps_left)
        return Appraisal(value, chosen, judge.values(inputs, action).centred)

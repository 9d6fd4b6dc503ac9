"""Soft Actor-Critic for a Box of actions."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Float

from valuerl.agents.actor_critic import SoftActorCritic, unless_warming_up
from valuerl.agents.learning import Lesson, Losses, Now, State
from valuerl.agents.models import (
    Acted,
    Actions,
    Architecture,
    BoxModel,
    Choice,
    Exploration,
    MakeNetwork,
    Model,
    Valuation,
)
from valuerl.agents.traces import Appraisal, traced_targets
from valuerl.arrays import Array, Mask, Observation
from valuerl.equations import huber, squashed_gaussian
from valuerl.networks.inputs import Inputs
from valuerl.networks.pytree import pytree
from valuerl.replay.windows import Batch, Window
from valuerl.settings.recipes import Recipe
from valuerl.settings.schema import Weight, setting

LOG_STD_RANGE = (-10.0, 2.0)
LEAP = "Draws the actor to random actions that the critics rate above its own."


@pytree
class GaussianActorCritic(BoxModel):
    @classmethod
    def create_networks(
        cls, a: Architecture, network: MakeNetwork, rng: np.random.Generator
    ) -> dict[str, Any]:
        size, outputs = a.spaces.actions.size, cls.critic_outputs(a)
        critics = tuple(network(outputs, extra_inputs=size) for _ in range(a.critics))
        return {"critics": critics, "actor": network(2 * size)}

    @classmethod
    def critic_outputs(cls, a: Any) -> int:
        return 1 + a.center_rewards

    def sample(self, inputs: Inputs, noise: Actions) -> tuple[Actions, Float[Array, " batch"]]:
        """An action in [−1, 1], and its log-density."""
        outputs, size = self.actor(inputs), noise.shape[-1]
        return squashed_gaussian(outputs[:, :size], outputs[:, size:].clip(*LOG_STD_RANGE), noise)

    def mean(self, inputs: Inputs) -> Actions:
        """Of the Gaussian, before it is squashed."""
        outputs = self.actor(inputs)
        return outputs[:, : outputs.shape[1] // 2]

    def leap_loss(
        self, inputs: Inputs, tried: Actions, advantage: Float[Array, " batch"], weight: float
    ) -> Float[Array, " batch"]:
        """A gradient can't cross a plateau, so the mean is also drawn to any better random try."""
        return weight * stop_gradient(advantage).clip(0) * huber(self.mean(inputs) - tried).mean(-1)

    def best_action(self, observation: Observation, mask: Mask) -> Actions:
        mean = self.mean(self.inputs(observation))
        return mean.__array_namespace__().tanh(mean)

    def choose(
        self, observation: Observation, mask: Mask, noise: Array, soft: bool, epsilon: float
    ) -> Choice:
        if not soft:  # Q values the sampling policy, and says nothing of the greedy one's return.
            zeros = noise[:, 0] * 0
            return Choice(self.best_action(observation, mask), zeros * np.nan, zeros)
        inputs = self.inputs(observation)
        action, log_density = self.sample(inputs, noise)
        return Choice(action, self.q_values(inputs, action), -log_density)


class SAC(SoftActorCritic):
    leap: Weight = setting(0.0, LEAP)

    learns: ClassVar[type[Model]] = GaussianActorCritic
    defaults: ClassVar = {"alpha": "auto", "critics": 2}

    @property
    def keeps_centre(self) -> bool:
        return self.settings.trace > 0

    def implied(self, chosen: Collection[str]) -> Recipe:
        return {"target_entropy": -self.spaces.actions.size}

    def act(self, model: Any, observation: Observation, mask: Mask, how: Exploration) -> Acted:
        action, log_density = model.sample(model.inputs(observation), how.noise)
        return unless_warming_up(action, -log_density, how)

    def noise_size(self, model: Any) -> int:
        return 2 * self.settings.batch_size * self.spaces.actions.size

    def loss(self, state: State, batch: Batch | Lesson, now: Now) -> Losses:
        model: GaussianActorCritic = state.model
        frozen, inputs = stop_gradient(model), model.inputs(batch.observation)
        noise, next_noise = now.noise.reshape(2, *batch.action.shape)
        action, log_density = model.sample(inputs, noise)
        q = frozen.values(inputs, action).centred
        value = q - frozen.alpha * log_density
        if self.leap:
            advantage = frozen.values(inputs, jnp.tanh(next_noise)).centred - q
            value -= model.leap_loss(inputs, next_noise, advantage, self.leap)
        critics = self.critic_loss(model, replace(frozen, critics=state.targets), batch, next_noise)
        return self.steered(model, critics, value, -log_density - self.target_entropy)

    def critic_loss(self, model: Any, judge: Any, batch: Any, next_noise: Actions) -> Losses:
        """The judge is the model with its target networks, and takes no gradient."""
        if isinstance(batch, Lesson):
            target = batch.target.centred
        else:
            after = model.inputs(batch.next_observation)
            action, log_density = judge.sample(after, next_noise)
            value = judge.values(after, action).centred - judge.alpha * log_density
            target = batch.reward + batch.discount * value
        return self.regress(model, batch, model.judgements(batch.observation, batch.action), target)

    def returns(self, state: State, window: Window, now: Now) -> Valuation:
        judge = replace(state.model, critics=state.targets)
        noise = jnp.split(now.noise, 2, 1)[1]  # A lesson's target needs none of its own.

        def appraise(observation: Observation, mask: Mask, action: Actions) -> Appraisal:
            inputs = judge.inputs(observation)
            own, log_density = judge.sample(inputs, jnp.resize(noise, action.shape))
            chosen, steps_left = judge.values(inputs, own)
            value = Valuation(chosen - judge.alpha * log_density, steps_left)
            return Appraisal(value, chosen, judge.values(inputs, action).centred)

        appraisal = window.at_states(appraise)
        return traced_targets(judge, window, appraisal, self.settings.trace, now.trace_tolerance)

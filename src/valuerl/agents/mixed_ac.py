"""lambda-ac for actions that mix choices with amounts. `auto` uses it for them.

The choices come first, and the actor and the critics see them as a part of the state. So each
choice has amounts of its own. A third network, the chooser, learns what the critics think of each
choice with the amounts that the actor would give it.
"""

from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from valuerl import behaviors
from valuerl.agents.lambda_ac import AveragedActorCritic, LambdaActorCritic
from valuerl.agents.learning import Now, PerSample, State, of_parts
from valuerl.agents.models import (
    Acted,
    Actions,
    Architecture,
    Choice,
    Exploration,
    MakeNetwork,
)
from valuerl.arrays import Array, Mask, Observation
from valuerl.equations import mask_illegal
from valuerl.networks.inputs import Inputs
from valuerl.networks.network import Network
from valuerl.networks.pytree import pytree

Indices = Int[Array, "batch ..."]


@pytree
class MixedModel(AveragedActorCritic):
    chooser: Network

    takes: ClassVar = "mixed"

    @classmethod
    def create_networks(
        cls, a: Any, network: MakeNetwork, rng: np.random.Generator
    ) -> dict[str, Any]:
        def seeing_choices(outputs: int, extra_inputs: int = 0) -> Network:
            return network(outputs, extra_inputs=extra_inputs + a.spaces.choices.width)

        box: Architecture = replace(a, spaces=replace(a.spaces, actions=a.spaces.actions.amounts))
        chooser = network(a.spaces.choices.size)
        return super().create_networks(box, seeing_choices, rng) | {"chooser": chooser}

    @property
    def actions(self) -> Any:
        return self.architecture.spaces.actions

    def preferences(self, inputs: Inputs) -> Float[Array, "batch ..."]:
        return self.actions.choices.arranged(self.chooser(inputs))

    def pick(self, inputs: Inputs, mask: Mask, epsilon: Any = None, uniform: Any = None) -> Indices:
        """The best legal choices, or each at random with the chance `epsilon`."""
        legal = self.actions.choices.legal(mask)
        preferences = mask_illegal(self.preferences(inputs), legal)
        if epsilon is None:
            return preferences.argmax(-1)
        p = behaviors.with_random_actions(behaviors.greedy(preferences), epsilon, legal)
        return behaviors.draw(p, uniform)

    def given(self, inputs: Inputs, index: Indices) -> Inputs:
        return inputs._replace(vectors=(*inputs.vectors, self.actions.choices.features(index)))

    def situation(self, observation: Observation, mask: Mask) -> Inputs:
        inputs = self.inputs(observation)
        return self.given(inputs, self.pick(inputs, mask))

    def decision(self, observation: Observation, action: Actions) -> tuple[Inputs, Actions]:
        index, amounts = self.actions.split(action)
        return self.given(self.inputs(observation), index), amounts

    def q_values(self, inputs: Inputs, *action: Array) -> PerSample:
        index, amounts = self.actions.split(*action)
        return self.uncentred(self.values(self.given(inputs, index), amounts))

    def best_action(self, observation: Observation, mask: Mask) -> Actions:
        inputs = self.inputs(observation)
        mean = self.mean(self.given(inputs, index := self.pick(inputs, mask)))
        return self.actions.joined(index, mean.__array_namespace__().tanh(mean))

    def choose(
        self, observation: Observation, mask: Mask, noise: Array, soft: bool, epsilon: float
    ) -> Choice:
        inputs = self.inputs(observation)
        index = self.pick(inputs, mask)
        amounts, _ = self.sample(self.given(inputs, index), epsilon * noise[:, : self.size])
        action = self.actions.joined(index, amounts)
        return Choice(action, self.q_values(inputs, action), noise[:, 0] * 0)

    def draw_noise(self, rng: np.random.Generator, *batch: int) -> Float[np.ndarray, "*batch n"]:
        uniform = rng.random((*batch, self.actions.choices.indices), np.float32)
        return np.concatenate([super().draw_noise(rng, *batch), uniform], -1)


class MixedActorCritic(LambdaActorCritic):
    learns: ClassVar = MixedModel

    @property
    def can_factor(self) -> bool:
        return True

    @property
    def redrawn(self) -> float:
        """The share of the choices that differ in a try: about two, which may go together."""
        return min(1, 2 / self.spaces.choices.indices)

    def init(self, rng: np.random.Generator) -> State:
        return self.with_optimizers(self.create_model(rng), "critics", "explorer", "chooser")

    def act(self, model: Any, observation: Observation, mask: Mask, how: Exploration) -> Acted:
        inputs = model.inputs(observation)
        chance = self.extra_noise(model, len(how.noise)).clip(0, 1)
        epsilon = jnp.maximum(how.epsilon, self.redrawn * chance)
        index = model.pick(inputs, mask, epsilon, how.noise[:, 2 * self.size :])
        acted = self.explore(model, model.given(inputs, index), how)
        return acted._replace(action=model.actions.joined(index, acted.action))

    def tries(self, model: MixedModel, inputs: Inputs, batch: Any, now: Now, share: Any) -> Indices:
        uniform = jax.random.uniform(now.key, (len(batch.weight), self.spaces.choices.indices))
        return model.pick(inputs, batch.mask, share * self.redrawn, uniform)

    def practice(self, model: MixedModel, batch: Any, now: Now) -> Inputs:
        """Half of them with other choices than the best, whose amounts must be good to compete."""
        inputs, odd = model.inputs(batch.observation), np.arange(len(batch.weight))[:, None] % 2
        return model.given(inputs, self.tries(model, inputs, batch, now, odd.astype("f4")))

    def chooser_loss(self, model: MixedModel, batch: Any, now: Now) -> Float[Array, ""]:
        """(W(s, k) − W(s, k*) − (Q(s, k, μ(s, k)) − Q(s, k*, μ(s, k*))))², for a try k"""
        inputs, critic = model.inputs(batch.observation), self.guide(model, now)
        preferences = model.preferences(inputs)

        def error(index: Indices) -> PerSample:
            given = model.given(inputs, index)
            q = model.judged_by(critic, given, jnp.tanh(model.exploring().mean(given))).centred
            return of_parts(preferences, index) - q / model.scale * self.value_unit

        best, tried = model.pick(inputs, batch.mask), self.tries(model, inputs, batch, now, 1.0)
        return (batch.weight * (error(tried) - error(best)) ** 2).mean()

    def update_actor(self, state: State, batch: Any, now: Now) -> State:
        state, _ = self.step(state, "chooser", lambda x: (self.chooser_loss(x, batch, now), 0), now)
        return super().update_actor(state, batch, now)

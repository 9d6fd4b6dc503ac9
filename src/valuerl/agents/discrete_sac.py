"""Soft Actor-Critic for discrete actions, where each expectation is an exact sum."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Float

from valuerl.agents.actor_critic import SoftActorCritic
from valuerl.agents.learning import Losses, Now, State, of_action
from valuerl.agents.models import (
    Acted,
    Architecture,
    DiscreteModel,
    Exploration,
    MakeNetwork,
    Valuation,
    lowest,
)
from valuerl.arrays import Array, Mask, Observation
from valuerl.equations import entropy, mask_illegal, policy_value, softmax
from valuerl.networks.inputs import Inputs
from valuerl.networks.network import Network
from valuerl.networks.pytree import pytree
from valuerl.replay.windows import Batch
from valuerl.settings.recipes import Recipe


@pytree
class DiscreteActorCritic(DiscreteModel):
    actor: Network

    @classmethod
    def create_networks(
        cls, a: Architecture, network: MakeNetwork, rng: np.random.Generator
    ) -> dict[str, Any]:
        *critics, actor = (network(a.spaces.actions.size) for _ in range(a.critics + 1))
        return {"critics": tuple(critics), "actor": actor}

    def values(self, inputs: Inputs, *action: Array) -> Valuation:
        return Valuation(lowest([self.estimate(critic, inputs).centred for critic in self.critics]))

    def preferences(self, inputs: Inputs) -> Float[Array, "batch actions"]:
        return self.actor(inputs)

    @property
    def temperature(self) -> float:
        return 1.0


class DiscreteSAC(SoftActorCritic):
    learns: ClassVar = DiscreteActorCritic

    def implied(self, chosen: Collection[str]) -> Recipe:
        return {"target_entropy": 0.3 * self.most_entropy}

    def act(self, model: Any, observation: Observation, mask: Mask, how: Exploration) -> Acted:
        return model.explore(model.preferences(model.inputs(observation)), mask, how)

    def loss(self, state: State, batch: Batch, now: Now) -> Losses:
        model: DiscreteActorCritic = state.model
        alpha, legal = stop_gradient(model.alpha), model.legal(batch.mask)
        inputs, after = model.inputs(batch.observation), model.inputs(batch.next_observation)
        logits = mask_illegal(model.actor(inputs), legal)
        next_logits = mask_illegal(model.actor(after), model.legal(batch.next_mask))
        q = [model.estimate(critic, inputs).centred for critic in model.critics]
        next_q = replace(model, critics=state.targets).q_values(after)

        taken = [Valuation(jax.vmap(of_action)(values, batch.action)) for values in q]
        target = batch.reward + batch.discount * policy_value(next_logits, next_q, alpha)
        value = policy_value(logits, stop_gradient(lowest(q)), alpha)
        wanted: Array = self.target_entropy
        if legal is not None:  # Fewer actions allow less entropy, and α would run away.
            wanted *= jnp.log(legal.sum(-1)) / math.log(max(2, legal.shape[-1]))
        critics = self.regress(model, batch, taken, target)
        return self.steered(model, critics, value, entropy(softmax(logits)) - wanted)

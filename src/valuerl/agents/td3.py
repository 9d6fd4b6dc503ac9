"""TD3: a deterministic actor, with twin critics, smoothed targets and delayed policy updates."""

from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from valuerl.agents.actor_critic import DelayedActorCritic, unless_warming_up
from valuerl.agents.learning import Losses, Now, State
from valuerl.agents.models import (
    Acted,
    Actions,
    Architecture,
    BoxModel,
    Choice,
    Exploration,
    MakeNetwork,
)
from valuerl.arrays import Array, Mask, Observation
from valuerl.networks.inputs import Inputs
from valuerl.networks.pytree import pytree
from valuerl.replay.windows import Batch
from valuerl.settings.schema import Weight, setting


@pytree
class DeterministicActorCritic(BoxModel):
    @classmethod
    def create_networks(
        cls, a: Architecture, network: MakeNetwork, rng: np.random.Generator
    ) -> dict[str, Any]:
        size = a.spaces.actions.size
        critics = tuple(network(1, extra_inputs=size) for _ in range(a.critics))
        return {"critics": critics, "actor": network(size)}

    def policy(self, inputs: Inputs) -> Actions:
        outputs = self.actor(inputs)
        return outputs.__array_namespace__().tanh(outputs)

    def best_action(self, observation: Observation, mask: Mask) -> Actions:
        return self.policy(self.inputs(observation))

    def choose(
        self, observation: Observation, mask: Mask, noise: Array, soft: bool, epsilon: float
    ) -> Choice:
        """Here `epsilon` is the deviation of the noise."""
        inputs = self.inputs(observation)
        action = (self.policy(inputs) + epsilon * noise).clip(-1, 1)
        return Choice(action, self.q_values(inputs, action), noise[:, 0] * 0)


class TD3(DelayedActorCritic):
    exploration_noise: Weight = setting(0.1, "Deviation of the noise on actions in [−1, 1].")
    target_noise: Weight = setting(0.2, "Deviation of the noise that smooths the target's action.")
    target_noise_clip: Weight = setting(0.5, "The largest size of that noise.")

    learns: ClassVar = DeterministicActorCritic
    defaults: ClassVar = {"critics": 2}

    def architecture_parts(self) -> dict[str, Any]:
        return {"epsilon": self.exploration_noise}

    def init(self, rng: np.random.Generator) -> State:
        """`extra` is the target actor."""
        model = self.create_model(rng)
        return self.with_optimizers(model, "critics", "actor")._replace(extra=model.actor)

    def act(self, model: Any, observation: Observation, mask: Mask, how: Exploration) -> Acted:
        action = model.best_action(observation, mask) + self.exploration_noise * how.noise
        return unless_warming_up(action.clip(-1, 1), jnp.nan, how)

    def noise_size(self, model: Any) -> int:
        return self.settings.batch_size * self.spaces.actions.size

    def loss(self, state: State, batch: Batch, now: Now) -> Losses:
        """y = r + d · minₖ Qₖ⁻(s′, π⁻(s′) + clip(noise))"""
        model, limit = state.model, self.target_noise_clip
        judge = replace(model, critics=state.targets, actor=state.extra)
        after = model.inputs(batch.next_observation)
        noise = (self.target_noise * now.noise).clip(-limit, limit).reshape(batch.action.shape)
        value = judge.q_values(after, (judge.policy(after) + noise).clip(-1, 1))
        taken = model.judgements(batch.observation, batch.action)
        return self.regress(model, batch, taken, batch.reward + batch.discount * value)

    def actor_loss(self, model: DeterministicActorCritic, batch: Batch) -> Float[Array, ""]:
        """−Q₁(s, π(s))"""
        inputs = model.inputs(batch.observation)
        q = model.judged_by(model.critics[0], inputs, model.policy(inputs)).centred
        return -(batch.weight * q).mean() / model.scale

    def update_actor(self, state: State, batch: Batch, now: Now) -> State:
        state, _ = self.step(state, "actor", lambda x: (self.actor_loss(x, batch), None), now)
        online = state.model.critics, state.model.actor
        targets, actor = self.followed((state.targets, state.extra), online, now)
        return state._replace(targets=targets, extra=actor)

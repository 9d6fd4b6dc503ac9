"""An actor-critic for the least time to a good policy. `auto` uses it for Box actions.

It is SAC's sampling actor on λ-returns that hold no entropy, so Q is an expected return. It has no
schedule: in place of a falling learning rate, the policy is the actor's running mean.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from valuerl.agents.actor_critic import DelayedActorCritic, unless_warming_up
from valuerl.agents.learning import Lesson, Losses, Now, State
from valuerl.agents.models import (
    Acted,
    Actions,
    Architecture,
    Choice,
    Exploration,
    MakeNetwork,
    Model,
    Valuation,
)
from valuerl.agents.optimizers import blended
from valuerl.agents.sac import LEAP, GaussianActorCritic
from valuerl.agents.traces import Appraisal, traced_targets
from valuerl.arrays import Array, Mask, Observation
from valuerl.equations import squashed_gaussian
from valuerl.networks.inputs import Inputs
from valuerl.networks.layers import RMSNorm
from valuerl.networks.network import Network
from valuerl.networks.pytree import pytree
from valuerl.replay.windows import Batch, Window
from valuerl.settings.recipes import OfBudget, Recipe
from valuerl.settings.schema import Positive, Real, Weight, setting

ALPHA_RATE = 2e-3  # The most that one of the actor's updates changes log α.
RECENCY = 10  # The policy averages about the last 1/this of the actor's updates.


@pytree
class AveragedActorCritic(GaussianActorCritic):
    explorer: Any  # The actor that learns and acts in training. `actor` is its running mean.

    @classmethod
    def create_networks(
        cls, a: Architecture, network: MakeNetwork, rng: np.random.Generator
    ) -> dict[str, Any]:
        def quiet(plain: Network, gain: float) -> Network:
            output = replace(
                plain.output, weight=gain * plain.output.weight, bias=0 * plain.output.bias
            )
            return replace(plain, output=output, norms=tuple(x and RMSNorm() for x in plain.norms))

        plain = super().create_networks(a, network, rng)
        actor, critics = quiet(plain["actor"], 0.01), tuple(quiet(x, 0.1) for x in plain["critics"])
        log_alpha = np.array(np.log(0.01), np.float32)
        return {"critics": critics, "actor": actor, "explorer": actor, "log_alpha": log_alpha}

    def exploring(self) -> Any:
        return replace(self, actor=self.explorer, explorer=None)

    def situation(self, observation: Observation, mask: Mask) -> Inputs:
        """What is known when the Box's action is chosen."""
        return self.inputs(observation)

    def draw_noise(self, rng: np.random.Generator, *batch: int) -> Float[np.ndarray, "*batch n"]:
        """For the actor's own sample, and for the noise on top."""
        return rng.standard_normal((*batch, 2 * self.size), np.float32)

    @property
    def size(self) -> int:
        return self.architecture.spaces.actions.amounts.size  # type: ignore[union-attr]

    def sample(self, inputs: Inputs, noise: Actions) -> tuple[Actions, Float[Array, " batch"]]:
        outputs, size = self.actor(inputs), noise.shape[-1]
        log_std = 3 * outputs.__array_namespace__().tanh(outputs[:, size:] + 0.5) - 2
        return squashed_gaussian(outputs[:, :size], log_std, noise)

    def choose(
        self, observation: Observation, mask: Mask, noise: Array, soft: bool, epsilon: float
    ) -> Choice:
        """Here `epsilon` is 1 to sample, and 0 for the mean."""
        inputs = self.inputs(observation)
        action, _ = self.sample(inputs, epsilon * noise[:, : self.size])
        return Choice(action, self.q_values(inputs, action), noise[:, 0] * 0)


class LambdaActorCritic(DelayedActorCritic):
    target_entropy: Real = setting(0.0, "What α aims at. Default: −1 for each dimension.")
    actor_rate: Positive = setting(0.25, "The actor's learning rate, as a share of the critics'.")
    exploration_noise: Weight = setting(
        0.3,
        "More noise on the last environment's actions. The others get less, and the first none.",
    )
    leap: Weight = setting(0.1, LEAP)

    learns: ClassVar[type[Model]] = AveragedActorCritic
    value_unit: ClassVar = 10.0
    defaults: ClassVar = {
        "critics": 2,
        "optimizer": "soap",
        "learning_rate": 2e-3,
        "learning_rate_decay": 1.0,
        "layer_norm": True,
        "normalize": True,
        "damp_spikes": True,
        "center_rewards": True,
        "trace": 0.7,
        "trace_tolerance": 12.0,
        "n_step": 8,
        "tau": 0.04,
        "favor_recent": True,
        "box": {
            "num_envs": 16,
            "short_start": 0.1,
            "batch_size": 256,
            "steps_per_update": None,
            "warmup_steps": OfBudget(0.1, least=1_000, most=5_000),
            "replay_size": 1_000_000,
        },
    }

    def implied(self, chosen: Collection[str]) -> Recipe:
        """A small budget speaks of a slow simulator, and many inputs make an update costly."""
        is_wide = sum(leaf.width for leaf in self.spaces.leaves) > 200
        steps = OfBudget(1 / 8_000, least=2, most=8).of(self.settings.steps) * (1 + is_wide)
        ratio = {"steps_per_update": steps, "round_steps": 32 * steps}
        return ratio | {"target_entropy": -self.size}

    @property
    def size(self) -> int:
        """Of the Box."""
        return self.spaces.actions.amounts.size  # type: ignore[union-attr]

    @property
    def most_entropy(self) -> float:
        return self.size * math.log(2)

    def faults(self) -> Iterator[str]:
        yield from self.entropy_faults(self.target_entropy)

    def architecture_parts(self) -> dict[str, Any]:
        return {"epsilon": 1.0, "learned_alpha": True}

    @property
    def keeps_centre(self) -> bool:
        return self.settings.trace > 0

    def acting_model(self, model: Any, round_number: int, rng: np.random.Generator) -> Any:
        return super().acting_model(model.exploring(), round_number, rng)

    def act(self, model: Any, observation: Observation, mask: Mask, how: Exploration) -> Acted:
        return self.explore(model, model.inputs(observation), how)

    def boldness(self, envs: int) -> Float[np.ndarray, "envs 1"]:
        return self.exploration_noise * np.linspace(0, 1, envs, dtype="f4")[:, None] ** 2

    def explore(self, model: Any, inputs: Inputs, how: Exploration) -> Acted:
        own, more = jnp.split(how.noise[:, : 2 * self.size], 2, 1)
        action, log_density = model.sample(inputs, own)
        action += self.boldness(len(own)) * more
        return unless_warming_up(action.clip(-1, 1), -log_density, how._replace(noise=own))

    def noise_size(self, model: Any) -> int:
        return 2 * self.settings.batch_size * self.size

    def returns(self, state: State, window: Window, now: Now) -> Valuation:
        """Q(λ), cut short only where the action taken was clearly worse than the actor's."""
        noise = jnp.split(now.noise, 2, 1)[1]

        def appraise(observation: Observation, mask: Mask, action: Actions) -> Appraisal:
            judge, inputs, own = self.judging(
                state, observation, mask, jnp.resize(noise, (len(action), self.size))
            )
            chosen = judge.judged_by(judge.critics[0], inputs, own).centred
            taken = judge.judgements(observation, action)[0].centred
            return Appraisal(judge.values(inputs, own), chosen, taken)

        trace = self.settings.trace, self.settings.trace_tolerance
        return traced_targets(state.model, window, window.at_states(appraise), *trace)

    def judging(
        self, state: State, observation: Observation, mask: Mask, noise: Actions
    ) -> tuple[Any, Inputs, Actions]:
        """The target networks, and what they value for V(s) = minₖ Qₖ⁻(s, a): a sample a."""
        judge = replace(state.model.exploring(), critics=state.targets)
        inputs = judge.situation(observation, mask)
        return judge, inputs, judge.sample(inputs, noise)[0]

    def loss(self, state: State, batch: Batch | Lesson, now: Now) -> Losses:
        if isinstance(batch, Lesson):
            target = batch.target.centred
        else:
            noise = now.noise.reshape(2, -1, self.size)[1]
            judge, *chosen = self.judging(state, batch.next_observation, batch.next_mask, noise)
            target = batch.reward + batch.discount * judge.values(*chosen).centred
        return self.regress(
            state.model, batch, state.model.judgements(batch.observation, batch.action), target
        )

    def practice(self, model: Any, batch: Any, now: Now) -> Inputs:
        """The situations that the actor learns in."""
        return model.inputs(batch.observation)

    def actor_loss(self, model: Any, critic: Network, batch: Any, now: Now) -> tuple[Array, Array]:
        """α log π(a|s) − Q(s, a), and the entropy."""
        actor, inputs = model.exploring(), self.practice(model, batch, now)
        noise, tried = now.noise.reshape(2, -1, self.size)
        action, log_density = actor.sample(inputs, noise)
        q = model.judged_by(critic, inputs, action).centred
        loss = model.alpha * log_density - q
        if self.leap:
            advantage = model.judged_by(critic, inputs, jnp.tanh(tried)).centred - q
            loss += actor.leap_loss(inputs, tried, advantage, self.leap)
        entropy = -(batch.weight * log_density).mean()
        return (batch.weight * loss).mean() / model.scale, entropy

    def init(self, rng: np.random.Generator) -> State:
        return self.with_optimizers(self.create_model(rng), "critics", "explorer")

    def guide(self, model: Any, now: Now) -> Network:
        """The critics take turns at guiding the actor, which costs less."""
        turn, critics = now.number // self.policy_delay, model.critics
        each = zip(*map(jax.tree.leaves, critics), strict=True)
        chosen = [jax.lax.select_n(turn % len(critics), *leaves) for leaves in each]
        return jax.tree.unflatten(jax.tree.structure(critics[0]), chosen)

    def update_actor(self, state: State, batch: Any, now: Now) -> State:
        turn, critic = now.number // self.policy_delay, self.guide(state.model, now)
        slower = now._replace(learning_rate=self.actor_rate * now.learning_rate)
        state, entropy = self.step(
            state, "explorer", lambda model: self.actor_loss(model, critic, batch, now), slower
        )
        model, shortfall = state.model, (self.target_entropy - entropy) / self.size
        model = replace(
            model,
            actor=blended(model.actor, model.explorer, RECENCY / (turn + RECENCY)),
            log_alpha=model.log_alpha + ALPHA_RATE * (4 * shortfall).clip(-1, 1),
        )
        return state._replace(model=model, targets=self.followed(state.targets, model.critics, now))

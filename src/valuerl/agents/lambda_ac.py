"""An actor-critic for the least time to a good policy. `auto` uses it for Box actions.

It is SAC's sampling actor on λ-returns that hold no entropy, so Q is an expected return. It has no
schedule: in place of a falling learning rate, the policy is the actor's running mean.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from valuerl.agents.actor_critic import DelayedActorCritic, unless_warming_up
from valuerl.agents.algorithm import Condition
from valuerl.agents.learning import Lesson, Losses, Now, PerSample, State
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
from valuerl.networks.pytree import pytree, static
from valuerl.replay.windows import Batch, Window
from valuerl.settings.recipes import OfBudget, Recipe
from valuerl.settings.schema import Positive, Real, Weight, setting

ALPHA_RATE = 2e-3  # The most that one of the actor's updates changes log α.
RECENCY = 10  # The policy averages about the last 1/this of the actor's updates.
BOLDER = 2.5  # A bold run's exploration noise and τ are this much larger.
STRICTER = 12  # And its traces' tolerance is this much smaller.
MOST_FORECAST = 64  # Inputs. More would cost as much as a layer, and crowd the value out.


@dataclass(frozen=True, kw_only=True)
class ForecastingArchitecture(Architecture):
    forecasts: int = 0  # Outputs of each critic after its value: one for each input's next change.


@pytree
class AveragedActorCritic(GaussianActorCritic):
    architecture: ForecastingArchitecture = static()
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

    @classmethod
    def critic_outputs(cls, a: ForecastingArchitecture) -> int:
        return super().critic_outputs(a) + a.forecasts

    def judged_with_forecast(
        self, critic: Network, inputs: Inputs, action: Actions
    ) -> tuple[Valuation, Float[Array, "batch forecasts"]]:
        """Q(s, a) and f(s, a), from one pass."""
        outputs, steps_left = self.estimate(critic, inputs, action)
        return Valuation(outputs[:, 0], steps_left), outputs[:, 1:] / self.scale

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
    actor_rate: Positive = setting(
        0.25, "The actor's share of the learning rate. Default: 8 / inputs, from 0.08 to 0.25."
    )
    exploration_noise: Weight = setting(
        0.3,
        "More noise on the last environment's actions. The others get less, and the first none.",
    )
    leap: Weight = setting(0.1, LEAP)
    bold: bool = setting(
        False, "Explores and learns more boldly while no action changes an episode's length."
    )
    forecast: Weight = setting(
        0.0, "While the run is bold, weighs the critics' forecast of the next observation."
    )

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
        "bold": True,
        "forecast": 4.0,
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
        steps = OfBudget(1 / 8_000, least=2, most=8).of(self.settings.steps)
        steps *= 2 if self.spaces.width > 200 else 1
        ratio = {"steps_per_update": steps, "round_steps": 32 * steps}
        # Each weight moves at the optimiser's pace, so with more inputs an action moves further.
        actor_rate = min(0.25, max(0.08, 8 / self.spaces.width))
        return ratio | {"target_entropy": -self.size, "actor_rate": actor_rate}

    @property
    def size(self) -> int:
        """Of the Box."""
        return self.spaces.actions.amounts.size  # type: ignore[union-attr]

    def conditions(self) -> Iterator[Condition]:
        yield from super().conditions()
        s = self.settings
        is_plain = not (s.memory or s.network or self.spaces.has_images)
        yield "bold", s.center_rewards, "with center_rewards"
        yield "forecast", self.bold, "with bold"
        yield "forecast", is_plain, "without memory, images or your network"
        yield "forecast", self.spaces.width <= MOST_FORECAST, f"to at most {MOST_FORECAST} inputs"

    def faults(self) -> Iterator[str]:
        yield from self.entropy_faults(self.target_entropy)

    def architecture_parts(self) -> dict[str, Any]:
        forecasts = self.spaces.width if self.forecast else 0
        return {"epsilon": 1.0, "learned_alpha": True, "forecasts": forecasts}

    @property
    def keeps_centre(self) -> bool:
        return self.settings.trace > 0

    def if_bold(self, model: Model, bold: Any, careful: Any) -> Any:
        """Caution pays only where a mistake can end an episode."""
        if not self.bold or model.units is None:
            return careful
        return jnp.where(model.units.centred, bold, careful)

    def acting_model(self, model: Any, round_number: int, rng: np.random.Generator) -> Any:
        return super().acting_model(model.exploring(), round_number, rng)

    def act(self, model: Any, observation: Observation, mask: Mask, how: Exploration) -> Acted:
        return self.explore(model, model.inputs(observation), how)

    def extra_noise(self, model: Model, envs: int) -> Float[Array, "envs 1"]:
        most = self.exploration_noise * self.if_bold(model, BOLDER, 1)
        return most * np.linspace(0, 1, envs, dtype="f4")[:, None] ** 2

    def explore(self, model: Any, inputs: Inputs, how: Exploration) -> Acted:
        own, more = jnp.split(how.noise[:, : 2 * self.size], 2, 1)
        action, log_density = model.sample(inputs, own)
        action += self.extra_noise(model, len(own)) * more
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
            return Appraisal(self.value(judge, inputs, own), chosen, taken)

        s, model = self.settings, state.model
        tolerance = s.trace_tolerance / self.if_bold(model, STRICTER, 1)
        return traced_targets(model, window, window.at_states(appraise), s.trace, tolerance)

    def value(self, judge: Any, inputs: Inputs, action: Actions) -> Valuation:
        """V(s) = minₖ Qₖ⁻(s, a), or their mean in a bold run."""
        each = [judge.judged_by(critic, inputs, action) for critic in judge.critics]
        q = jnp.stack([one.centred for one in each])
        return each[0]._replace(centred=self.if_bold(judge, q.mean(0), q.min(0)))

    def judging(
        self, state: State, observation: Observation, mask: Mask, noise: Actions
    ) -> tuple[Any, Inputs, Actions]:
        """The target networks, and what they value for V(s): a sample of the actor."""
        judge = replace(state.model.exploring(), critics=state.targets)
        inputs = judge.situation(observation, mask)
        return judge, inputs, judge.sample(inputs, noise)[0]

    def loss(self, state: State, batch: Batch | Lesson, now: Now) -> Losses:
        if isinstance(batch, Lesson):
            target = batch.target.centred
        else:
            noise = now.noise.reshape(2, -1, self.size)[1]
            judge, *chosen = self.judging(state, batch.next_observation, batch.next_mask, noise)
            target = batch.reward + batch.discount * self.value(judge, *chosen).centred
        model, decision = state.model, state.model.decision(batch.observation, batch.action)
        said = [model.judged_with_forecast(critic, *decision) for critic in model.critics]
        losses = self.regress(model, batch, [q for q, _ in said], target)
        if not self.forecast:
            return losses
        misses = sum(self.miss(model, batch, forecast) for _, forecast in said)
        return losses._replace(other=losses.other + self.if_bold(model, self.forecast, 0) * misses)

    def miss(self, model: Any, batch: Any, forecast: Float[Array, "batch inputs"]) -> PerSample:
        """‖f(s, a) − (s′ − s)‖², which teaches a critic what actions do."""
        now, after = (
            jnp.concatenate(model.inputs(x).vectors, 1)
            for x in (batch.observation, batch.next_observation)
        )
        return ((forecast - (after - now)) ** 2).mean(1)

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
        targets = self.followed(state.targets, model.critics, now, self.if_bold(model, BOLDER, 1))
        return state._replace(model=model, targets=targets)

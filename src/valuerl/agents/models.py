"""Models: the weights of an agent, and all that a policy needs to act.

Except for images, every method runs on NumPy arrays as well as on JAX's.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Shaped

from valuerl import behaviors
from valuerl.arrays import Array, Observation
from valuerl.equations import entropy, mask_illegal, narrowed, softmax, squashed_gaussian
from valuerl.networks.heads import Head, duel
from valuerl.networks.inputs import Inputs, create_scaler, encode
from valuerl.networks.network import Network
from valuerl.networks.pytree import pytree, static
from valuerl.networks.scaling import ImageScaler, RewardUnits, Scaler
from valuerl.spaces.described import Spaces

LOG_STD_RANGE = (-10.0, 2.0)
Mask = Bool[Array, "batch flags"] | None


@dataclass(frozen=True)
class Architecture:
    """Enough to rebuild a model, with no environment, settings or rule at hand."""

    family: Literal["q", "discrete-sac", "sac"]
    spaces: Spaces
    hidden: tuple[int, ...]
    head: Head
    critics: int = 1  # A Q agent's members, or an actor-critic's critics.
    soft: bool = False
    epsilon: float = 0.0  # Share of random actions when a model that is not soft samples.
    normalize: bool = False
    layer_norm: bool = False
    dueling: bool = False
    noisy: bool = False
    normalize_images: bool = False
    scale_rewards: bool = False
    center_rewards: bool = False  # Each critic has one more output, for the steps that are left.
    learned_alpha: bool = False  # Then α is measured in the rewards' scale.
    advantage_learning: float = 0.0  # The networks widen the gaps between actions by 1/(1 − this).


class Valuation(NamedTuple):
    """Q in the user's units, in two parts, so that a large constant costs no precision."""

    centred: Float[Array, "batch ..."]
    steps_left: Float[Array, " batch"] | None  # Discounted. Each pays the rewards' centre.


class Choice(NamedTuple):
    action: Shaped[Array, "batch ..."]
    q: Float[Array, " batch"]  # Of that action.
    entropy: Float[Array, " batch"]  # Of the policy that chose it.


@pytree
class Model:
    architecture: Architecture = static()
    scalers: tuple[Scaler | ImageScaler | None, ...]
    critics: tuple[Network, ...]
    actor: Network | None
    log_alpha: Float[Array, ""] | None
    units: RewardUnits | None

    def inputs(self, observation: Observation) -> Inputs:
        return encode(self.architecture.spaces.leaves, self.scalers, observation)

    @property
    def scale(self) -> Float[Array, ""] | float:
        """The reward that one unit of a critic's output stands for."""
        return 1.0 if self.units is None else self.units.scale

    def estimate(self, critic: Network, inputs: Inputs, *action: Array) -> Valuation:
        outputs = critic(inputs, *action)
        if self.units is None:
            return Valuation(outputs, None)
        if not self.architecture.center_rewards:
            return Valuation(outputs * self.scale, None)
        return Valuation(outputs[:, :-1] * self.scale, self.units.steps_left(outputs[:, -1]))

    def uncentred(self, estimate: Valuation) -> Float[Array, "batch ..."]:
        centred, steps_left = estimate
        if self.units is None or steps_left is None:
            return centred
        return centred + (self.units.centre * steps_left).reshape(-1, *[1] * (centred.ndim - 1))

    def member(self, index: int) -> Self:
        architecture = replace(self.architecture, critics=1)
        return replace(self, architecture=architecture, critics=(self.critics[index],))

    @property
    def alpha(self) -> Float[Array, ""]:
        assert self.log_alpha is not None, "Only a soft model has an α."
        alpha = self.log_alpha.__array_namespace__().exp(self.log_alpha)
        return alpha * self.scale if self.architecture.learned_alpha else alpha

    def best_action(self, observation: Observation, mask: Mask) -> Shaped[Array, "batch ..."]:
        raise NotImplementedError

    def choose(
        self, observation: Observation, mask: Mask, noise: Array, soft: bool, epsilon: float
    ) -> Choice:
        """Act by the soft policy, or else ε-greedily. `noise` comes from `draw_noise`."""
        raise NotImplementedError

    def draw_noise(self, rng: np.random.Generator, *batch: int) -> Float[np.ndarray, "*batch n"]:
        raise NotImplementedError


class DiscreteModel(Model):
    def values(self, inputs: Inputs) -> Valuation:
        raise NotImplementedError

    def q_values(self, inputs: Inputs) -> Float[Array, "batch actions"]:
        return self.uncentred(self.values(inputs))

    def preferences(self, inputs: Inputs) -> Float[Array, "batch actions"]:
        """What the greedy policy maximises."""
        raise NotImplementedError

    def soft_policy(
        self, preferences: Float[Array, "batch actions"]
    ) -> Float[Array, "batch actions"]:
        raise NotImplementedError

    def legal(self, mask: Mask) -> Bool[Array, "batch actions"] | None:
        return self.architecture.spaces.actions.legal(mask)  # type: ignore[union-attr]

    def best_action(self, observation: Observation, mask: Mask) -> Shaped[Array, " batch"]:
        return mask_illegal(self.preferences(self.inputs(observation)), self.legal(mask)).argmax(-1)

    def choose(
        self, observation: Observation, mask: Mask, noise: Array, soft: bool, epsilon: float
    ) -> Choice:
        inputs, legal = self.inputs(observation), self.legal(mask)
        values = self.values(inputs)
        preferences = values.centred if self.actor is None else self.preferences(inputs)
        preferences = mask_illegal(preferences, legal)
        if soft or epsilon:
            p = self.soft_policy(preferences) if soft else behaviors.greedy(preferences)
            action = behaviors.draw(behaviors.with_random_actions(p, epsilon, legal), noise)
        else:
            action = preferences.argmax(-1)
        q = self.uncentred(values)
        return Choice(action, q[np.arange(len(q)), action], entropy(p) if soft else noise[:, 0] * 0)

    def draw_noise(self, rng: np.random.Generator, *batch: int) -> Float[np.ndarray, "*batch 1"]:
        return rng.random((*batch, 1), np.float32)


@pytree
class QModel(DiscreteModel):
    def outputs(self, critic: Network, inputs: Inputs) -> Valuation:
        """With `centred` as [batch, actions, atoms]."""
        flat, steps_left = self.estimate(critic, inputs)
        outputs = flat.reshape(flat.shape[0], -1, self.architecture.head.atoms)
        return Valuation(duel(outputs) if self.architecture.dueling else outputs, steps_left)

    def values(self, inputs: Inputs) -> Valuation:
        each = [self.outputs(critic, inputs) for critic in self.critics]
        first, *others = (self.architecture.head.mean(one.centred) for one in each)
        q = sum(others, first) / len(each) if others else first
        return Valuation(narrowed(q, self.architecture.advantage_learning), each[0].steps_left)

    def preferences(self, inputs: Inputs) -> Float[Array, "batch actions"]:
        return self.values(inputs).centred

    def soft_policy(
        self, preferences: Float[Array, "batch actions"]
    ) -> Float[Array, "batch actions"]:
        return softmax(preferences / self.alpha)


def lowest(values: list[Float[Array, "*shape"]]) -> Float[Array, "*shape"]:
    return values[0].__array_namespace__().stack(values).min(0)


@pytree
class DiscreteActorCritic(DiscreteModel):
    actor: Network

    def values(self, inputs: Inputs) -> Valuation:
        return Valuation(lowest([self.estimate(c, inputs).centred for c in self.critics]), None)

    def preferences(self, inputs: Inputs) -> Float[Array, "batch actions"]:
        return self.actor(inputs)

    def soft_policy(
        self, preferences: Float[Array, "batch actions"]
    ) -> Float[Array, "batch actions"]:
        return softmax(preferences)


@pytree
class GaussianActorCritic(Model):
    actor: Network

    def q_values(
        self, inputs: Inputs, action: Float[Array, "batch size"]
    ) -> Float[Array, " batch"]:
        return self.uncentred(self.values(inputs, action))

    def values(self, inputs: Inputs, action: Float[Array, "batch size"]) -> Valuation:
        each = [self.judged_by(critic, inputs, action) for critic in self.critics]
        return Valuation(lowest([one.centred for one in each]), each[0].steps_left)

    def judged_by(self, critic: Network, inputs: Inputs, action: Array) -> Valuation:
        column, steps_left = self.estimate(critic, inputs, action)
        return Valuation(column[:, 0], steps_left)

    def sample(
        self, inputs: Inputs, noise: Float[Array, "batch size"]
    ) -> tuple[Float[Array, "batch size"], Float[Array, " batch"]]:
        """An action in [−1, 1], and its log-density."""
        outputs, size = self.actor(inputs), noise.shape[-1]
        return squashed_gaussian(outputs[:, :size], outputs[:, size:].clip(*LOG_STD_RANGE), noise)

    def best_action(self, observation: Observation, mask: Mask) -> Float[Array, "batch size"]:
        mean = self.mean(self.inputs(observation))
        return mean.__array_namespace__().tanh(mean)

    def mean(self, inputs: Inputs) -> Float[Array, "batch size"]:
        """Of the Gaussian, before it is squashed."""
        outputs = self.actor(inputs)
        return outputs[:, : outputs.shape[1] // 2]

    def choose(
        self, observation: Observation, mask: Mask, noise: Array, soft: bool, epsilon: float
    ) -> Choice:
        if not soft:  # Q values the sampling policy, and says nothing of the greedy one's return.
            return Choice(
                self.best_action(observation, mask), noise[:, 0] * np.nan, noise[:, 0] * 0
            )
        inputs = self.inputs(observation)
        action, log_density = self.sample(inputs, noise)
        return Choice(action, self.q_values(inputs, action), -log_density)

    def draw_noise(self, rng: np.random.Generator, *batch: int) -> Float[np.ndarray, "*batch size"]:
        return rng.standard_normal((*batch, self.architecture.spaces.actions.size), np.float32)


def create_model(architecture: Architecture, rng: np.random.Generator, alpha: float = 1) -> Model:
    a, actions = architecture, architecture.spaces.actions.size

    def network(outputs: int, extra_inputs: int = 0) -> Network:
        options = {"layer_norm": a.layer_norm, "noisy": a.noisy}
        leaves = a.spaces.leaves
        return Network.create(rng, leaves, a.hidden, outputs, extra_inputs=extra_inputs, **options)

    scalers = tuple(create_scaler(x, a.normalize, a.normalize_images) for x in a.spaces.leaves)
    log_alpha = np.array(np.log(alpha), np.float32) if a.soft else None
    units = RewardUnits.create() if a.scale_rewards else None
    if a.family == "sac":
        critics = tuple(network(1 + a.center_rewards, actions) for _ in range(a.critics))
        return GaussianActorCritic(a, scalers, critics, network(2 * actions), log_alpha, units)
    outputs = (actions + a.dueling) * a.head.atoms + a.center_rewards
    critics = tuple(network(outputs) for _ in range(a.critics))
    if a.family == "discrete-sac":
        return DiscreteActorCritic(a, scalers, critics, network(actions), log_alpha, units)
    return QModel(a, scalers, critics, None, log_alpha, units)

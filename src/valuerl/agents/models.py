"""Models: the weights of an agent, and all that a policy needs to act.

Except for images and users' encoders, the built-in ones run on NumPy arrays as well as on JAX's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self, get_type_hints

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Shaped

from valuerl import behaviors
from valuerl.arrays import Array, Mask, Observation
from valuerl.equations import entropy, mask_illegal, softmax
from valuerl.networks.encoder import Encoder, MakeEncoder
from valuerl.networks.inputs import Inputs, create_scaler, encode, keep_whole, whole_like
from valuerl.networks.network import Network
from valuerl.networks.pytree import pytree, static
from valuerl.networks.recall import Recall, windowed
from valuerl.networks.scaling import ImageScaler, RewardUnits, Scaler
from valuerl.networks.shrinking import shrunk, shrunk_leaf
from valuerl.spaces.described import Spaces
from valuerl.spaces.observations import Leaf
from valuerl.spaces.portable import from_text

Actions = Float[Array, "batch size"]  # In a Box, scaled to [−1, 1].
MakeNetwork = Callable[..., Network]  # From a number of outputs, and `Network.create`'s options.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Enough to rebuild a model, with no environment or settings at hand."""

    family: str  # An algorithm that has this class of model.
    spaces: Spaces
    hidden: tuple[int, ...]
    network: str | None = None
    observation_space: str | None = None  # As text, where a `network` needs it.
    critics: int = 1
    soft: bool = False
    learned_alpha: bool = False  # Then α is measured in the rewards' scale.
    epsilon: float = 0.0  # How much a model that is not soft explores when it samples.
    normalize: bool = False
    normalize_images: bool = False
    damp_spikes: bool = False
    layer_norm: bool = False
    layer_norm_images: bool = False
    slim_images: bool = False
    scale_rewards: bool = False
    center_rewards: bool = False  # Each critic has one more output, for the steps that are left.
    memory: int | Literal["gru"] = 0
    memory_size: int = 0  # Of each GRU's state.
    clip_rewards: bool = False  # Then memory holds them clipped.

    @cached_property
    def step_columns(self) -> tuple[int, ...]:
        """Of a step in memory: whether it follows one, the action, the reward and each leaf."""
        leaves = (math.prod(leaf.shape) for leaf in self.spaces.leaves)
        return 1, self.spaces.actions.blank().size, 1, *leaves

    @cached_property
    def leaves(self) -> tuple[Leaf, ...]:
        """As the networks read them."""
        leaves = self.spaces.leaves
        return tuple(map(shrunk_leaf, leaves)) if self.slim_images else leaves

    def as_read(self, observation: Observation) -> Observation:
        if not self.slim_images:
            return observation
        return tuple(map(shrunk, self.spaces.leaves, observation))

    def networks(self, rng: np.random.Generator, encoder: MakeEncoder | None) -> MakeNetwork:
        steps = self.memory if isinstance(self.memory, int) and self.memory else 1

        def network(outputs: int, **options: Any) -> Network:
            reads: Any = self.leaves
            if encoder and self.observation_space:
                like = [whole_like(leaf, self.normalize) for leaf in reads]
                reads = Encoder.create(encoder, from_text(self.observation_space), like, rng)
            names = "hidden", "layer_norm", "layer_norm_images", "slim_images"
            usual = {name: getattr(self, name) for name in names}
            if recall := self.create_recall():
                recalled = steps * (self.spaces.actions.width + 2) + recall.change_width
                if isinstance(reads, Encoder):
                    recalled += (steps - 1) * reads.width
                else:
                    reads = tuple(windowed(leaf, steps) for leaf in reads)
                size = self.memory_size * (self.memory == "gru")
                usual |= {"recalled_inputs": recalled, "memory_size": size}
            return Network.create(rng, reads, outputs=outputs, **usual | options)

        return network

    def create_recall(self) -> Recall | None:
        with_changes = self.memory != 1 and not self.network
        return Recall.create(self.spaces.leaves, with_changes) if self.memory else None


class Valuation(NamedTuple):
    """Q in the user's units, in two parts, so that a large constant costs no precision."""

    centred: Float[Array, "batch ..."]
    steps_left: Float[Array, " batch"] | None = None  # Discounted. Each pays the rewards' centre.


class Exploration(NamedTuple):
    epsilon: Float[Array, "batch 1"]  # The chance of a random action. 1 during the warm-up.
    temperature: Float[Array, "batch 1"] | None
    noise: Float[Array, "batch n"]  # From the model's `draw_noise`.
    carried: Any = None  # What the episode's last action left.

    @property
    def key(self) -> Array:
        bits = jax.lax.bitcast_convert_type(self.noise, jnp.uint32)
        return jax.random.key(bits.sum())


class Acted(NamedTuple):
    action: Shaped[Array, "batch ..."]  # An index, or a vector in [−1, 1].
    entropy: Float[Array, " batch"] = None  # These two are for the log, and may be left out.
    greedy: Bool[Array, " batch"] = None
    carried: Any = None


class Choice(NamedTuple):
    action: Shaped[Array, "batch ..."]
    q: Float[Array, " batch"]  # Of that action.
    entropy: Float[Array, " batch"]  # Of the policy that chose it, if that is soft.


@pytree
class Model:
    architecture: Architecture = static()
    scalers: tuple[Scaler | ImageScaler | None, ...]
    units: RewardUnits | None
    log_alpha: Float[Array, ""] | None
    critics: tuple[Network, ...]
    recall: Recall | None = field(default=None, kw_only=True)

    takes: ClassVar[str | None] = None  # The kind of actions, if only one.

    @classmethod
    def architecture_class(cls) -> type[Architecture]:
        return get_type_hints(cls)["architecture"]

    @classmethod
    def create(
        cls,
        a: Architecture,
        rng: np.random.Generator,
        encoder: MakeEncoder | None = None,
        alpha: float = 1.0,
    ) -> Self:
        usual: Any = {"log_alpha": np.array(np.log(alpha), np.float32) if a.soft else None}
        return cls(
            architecture=a,
            scalers=tuple(
                create_scaler(x, a.normalize, a.normalize_images, a.damp_spikes, a.slim_images)
                for x in a.leaves
            ),
            units=RewardUnits.create() if a.scale_rewards else None,
            recall=a.create_recall(),
            **usual | cls.create_networks(a, a.networks(rng, encoder), rng),
        )

    @classmethod
    def create_networks(
        cls, a: Any, network: MakeNetwork, rng: np.random.Generator
    ) -> dict[str, Any]:
        """The `critics`, and each field that a subclass adds."""
        raise NotImplementedError(f"{cls.__name__} has no method create_networks")

    def trained(self) -> dict[str, Any]:
        """The fields that gradients change."""
        fixed = {"architecture", "scalers", "units", "recall", "real_actions"}
        names = {x.name for x in fields(self)} - fixed
        return {name: getattr(self, name) for name in names}

    def members(self) -> list[Self]:
        """The models of which evaluation picks one as the policy."""
        return [self]

    def inputs(self, observation: Observation) -> Inputs:
        """With memory, the observation's last item is a `History`."""
        if self.recall is None:
            return self._encoded(observation)
        read = self.recall.sequence if self.architecture.memory == "gru" else self.recall.window
        return read(self.architecture.spaces, self._encoded, observation[-1])

    def _encoded(self, observation: Observation) -> Inputs:
        a = self.architecture
        return (keep_whole if a.network else encode)(a.leaves, self.scalers, a.as_read(observation))

    @property
    def scale(self) -> Float[Array, ""] | float:
        """The reward that one unit of a critic's output stands for."""
        return 1.0 if self.units is None else self.units.scale

    def estimate(self, critic: Network, inputs: Inputs, *extra: Array) -> Valuation:
        outputs = critic(inputs, *extra)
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

    def values(self, inputs: Inputs, *action: Array) -> Valuation:
        """Of each discrete action, or of the given one."""
        raise NotImplementedError(f"{type(self).__name__} has no method values")

    def q_values(self, inputs: Inputs, *action: Array) -> Float[Array, "batch ..."]:
        return self.uncentred(self.values(inputs, *action))

    @property
    def alpha(self) -> Float[Array, ""]:
        assert self.log_alpha is not None, "Only a soft model has an α."
        alpha = self.log_alpha.__array_namespace__().exp(self.log_alpha)
        return alpha * self.scale if self.architecture.learned_alpha else alpha

    def best_action(self, observation: Observation, mask: Mask) -> Shaped[Array, "batch ..."]:
        raise NotImplementedError(f"{type(self).__name__} has no method best_action")

    def choose(
        self, observation: Observation, mask: Mask, noise: Array, soft: bool, epsilon: float
    ) -> Choice:
        """Act by the soft policy, or else greedily but for `epsilon`."""
        raise NotImplementedError(f"{type(self).__name__} has no method choose")

    def draw_noise(self, rng: np.random.Generator, *batch: int) -> Float[np.ndarray, "*batch n"]:
        raise NotImplementedError(f"{type(self).__name__} has no method draw_noise")


@pytree
class DiscreteModel(Model):
    """Where actions are factored, `actions` stands for [parts, choices], and values add up."""

    # Only while it trains beside runs with other numbers of actions. The rest are padding.
    real_actions: Bool[Array, " actions"] | None = field(default=None, kw_only=True)

    takes: ClassVar = "discrete"

    def preferences(self, inputs: Inputs) -> Float[Array, "batch actions"]:
        """What the greedy policy maximises."""
        return self.values(inputs).centred

    @property
    def temperature(self) -> Float[Array, ""] | float:
        """The soft policy is softmax(preferences / this)."""
        return self.alpha

    def legal(self, mask: Mask) -> Bool[Array, "batch actions"] | None:
        if self.real_actions is not None:
            return self.real_actions[None]
        return self.architecture.spaces.actions.legal(mask)  # type: ignore[union-attr]

    def best_action(self, observation: Observation, mask: Mask) -> Shaped[Array, " batch"]:
        return mask_illegal(self.preferences(self.inputs(observation)), self.legal(mask)).argmax(-1)

    def explore(
        self, preferences: Float[Array, "batch actions"], mask: Mask, how: Exploration
    ) -> Acted:
        """By a softmax, or greedily if there is no temperature, and at random with chance ε."""
        legal = self.legal(mask)
        preferences = mask_illegal(preferences, legal)
        greedy = how.temperature is None
        temperature = behaviors.aligned(how.temperature, preferences)
        p = behaviors.greedy(preferences) if greedy else softmax(preferences / temperature)
        p = behaviors.with_random_actions(p, how.epsilon, legal)
        action = behaviors.draw(p, how.noise)
        entropies, is_best = entropy(p), action == preferences.argmax(-1)
        if action.ndim == 1:
            return Acted(action, entropies, is_best)
        return Acted(action, entropies.sum(1), is_best.all(1))

    def choose(
        self, observation: Observation, mask: Mask, noise: Array, soft: bool, epsilon: float
    ) -> Choice:
        inputs = self.inputs(observation)
        values = self.values(inputs)
        by_value = type(self).preferences is DiscreteModel.preferences  # Spares a second pass.
        preferences = values.centred if by_value else self.preferences(inputs)
        if soft or epsilon:
            how = Exploration(epsilon, self.temperature if soft else None, noise)
            acted = self.explore(preferences, mask, how)
        else:
            acted = Acted(mask_illegal(preferences, self.legal(mask)).argmax(-1))
        xp = acted.action.__array_namespace__()
        taken = xp.take_along_axis(values.centred, acted.action[..., None], -1)
        q = self.uncentred(values._replace(centred=taken.reshape(len(noise), -1).sum(1)))
        return Choice(acted.action, q, acted.entropy if soft else noise[:, 0] * 0)

    def draw_noise(self, rng: np.random.Generator, *batch: int) -> Float[np.ndarray, "*batch n"]:
        return rng.random((*batch, self.architecture.spaces.choices.indices), np.float32)


@pytree
class BoxModel(Model):
    """Its critics read an action in [−1, 1] beside the observation."""

    actor: Network

    takes: ClassVar = "box"

    def judged_by(self, critic: Network, inputs: Inputs, action: Array) -> Valuation:
        column, steps_left = self.estimate(critic, inputs, action)
        return Valuation(column[:, 0], steps_left)

    def values(self, inputs: Inputs, *action: Array) -> Valuation:
        each = [self.judged_by(critic, inputs, *action) for critic in self.critics]
        return Valuation(self.combined([one.centred for one in each]), each[0].steps_left)

    def judgements(self, observation: Observation, action: Array) -> list[Valuation]:
        decision = self.decision(observation, action)
        return [self.judged_by(critic, *decision) for critic in self.critics]

    def decision(self, observation: Observation, action: Array) -> tuple[Inputs, Actions]:
        """What was known when the Box's action was chosen, and that action."""
        return self.inputs(observation), action

    def combined(self, values: list[Float[Array, " batch"]]) -> Float[Array, " batch"]:
        return lowest(values)

    def draw_noise(self, rng: np.random.Generator, *batch: int) -> Float[np.ndarray, "*batch size"]:
        return rng.standard_normal((*batch, self.architecture.spaces.actions.size), np.float32)


def lowest(values: list[Float[Array, "*shape"]]) -> Float[Array, "*shape"]:
    return values[0].__array_namespace__().stack(values).min(0)

"""What all agents share: gradients, the optimiser and the target networks.

Agents are pure. Their random numbers are arguments, drawn a round at a time on the host.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Bool, Float, Shaped

from valuerl import behaviors
from valuerl.agents.models import Architecture, DiscreteModel, Mask, Model, Valuation, create_model
from valuerl.arrays import Array, Observation
from valuerl.equations import entropy, mask_illegal, softmax
from valuerl.networks.network import Network
from valuerl.replay.ring import Batch
from valuerl.settings.resolve import Resolved


class AgentState(NamedTuple):
    model: Model
    targets: tuple[Network, ...]
    optimizer: Any


class Exploration(NamedTuple):
    epsilon: Float[Array, "batch 1"]  # 1 during the warm-up.
    temperature: Float[Array, "batch 1"]
    noise: Float[Array, "batch n"]


class Acted(NamedTuple):
    action: Shaped[Array, "batch ..."]
    entropy: Float[Array, " batch"]
    greedy: Bool[Array, " batch"]


class Losses(NamedTuple):
    loss: Float[Array, ""]
    q: Float[Array, ""]  # The mean over the batch.
    errors: Float[Array, " batch"]


class Lesson(NamedTuple):
    """Transitions whose targets are already worked out."""

    observation: Observation
    mask: Mask
    action: Shaped[Array, "batch ..."]
    target: Valuation


class Appraisal(NamedTuple):
    """What the target networks say of some states, and of the actions taken in them."""

    value: Valuation  # V(s)
    chosen: Float[Array, " batch"]  # Q of the policy's own action, centred.
    taken: Float[Array, " batch"]  # Q of the given action, centred.


@dataclass(frozen=True)
class Agent(ABC):
    settings: Resolved
    architecture: Architecture

    @abstractmethod
    def loss(
        self,
        model: Any,
        targets: tuple[Network, ...],
        batch: Batch | Lesson,
        weights: Float[Array, " batch"],
        noise: Float[Array, " n"],
    ) -> Losses:
        """One sum, whose gradient trains every network of the model."""

    def appraise(
        self,
        state: AgentState,
        observation: Observation,
        mask: Mask,
        action: Shaped[Array, "batch ..."],
        noise: Float[Array, "updates n"],
    ) -> Appraisal:
        """`noise` is that of the updates which will learn from the result."""
        raise NotImplementedError

    @abstractmethod
    def act(self, model: Any, observation: Observation, mask: Mask, how: Exploration) -> Acted: ...

    @property
    @abstractmethod
    def initial_alpha(self) -> float: ...

    @property
    def fixed_alpha(self) -> float:
        """An entropy weight in the user's units, or 0. Values are at least that large."""
        return 0.0

    def loss_unit(self, model: Model) -> Float[Array, ""] | float:
        """Divides the loss, so that its gradient has one size in any reward units."""
        scale = jax.lax.stop_gradient(model.scale)
        if self.settings.loss == "huber" or self.settings.distribution == "quantile":
            return scale * jnp.minimum(scale, 1)  # These are squares only below 1.
        return scale**2

    def unreported(self, model: Model, loss: Any) -> Any:
        """0, with the gradient of a loss that has no units. The log holds the TD loss alone."""
        return (loss - jax.lax.stop_gradient(loss)) * self.loss_unit(model)

    def learning_noise_size(self, model: Model) -> int:
        """How many Gaussian numbers one update needs."""
        return 0

    def actors(self, model: Model) -> list[Model]:
        """The models that take turns at acting, with only the weights that acting needs."""
        return [replace(model, critics=())]

    def init(self, rng: np.random.Generator) -> AgentState:
        model = create_model(self.architecture, rng, self.initial_alpha)
        shapes = jax.eval_shape(self._adam.init, _trained(model))
        return AgentState(model, model.critics, jax.tree.map(_zeros, shapes))

    def learn(
        self,
        state: AgentState,
        batch: Batch | Lesson,
        weights: Float[Array, " batch"],
        noise: Float[Array, " n"],
        learning_rate: Float[Array, ""],
        copy_target: Bool[Array, ""],
    ) -> tuple[AgentState, Losses]:
        def objective(trained: dict[str, Any]) -> tuple[Float[Array, ""], Losses]:
            model = replace(state.model, **trained)
            losses = self.loss(model, state.targets, batch, weights, noise)
            return losses.loss / self.loss_unit(state.model), losses

        trained = _trained(state.model)
        gradient, losses = jax.grad(objective, has_aux=True)(trained)
        step, optimizer = self._adam.update(self._clipped(gradient), state.optimizer)
        trained = jax.tree.map(lambda weight, s: weight - learning_rate * s, trained, step)
        model = replace(state.model, **trained)
        if self.settings.tau:
            targets = optax.incremental_update(model.critics, state.targets, self.settings.tau)
        else:
            targets = jax.lax.cond(copy_target, lambda: model.critics, lambda: state.targets)
        return AgentState(model, targets, optimizer), losses

    @property
    def _adam(self) -> optax.GradientTransformation:
        return optax.scale_by_adam(eps=self.settings.adam_epsilon)

    def _clipped(self, gradient: dict[str, Any]) -> dict[str, Any]:
        """Each network alone, so that one member's gradient never scales another's."""
        if not self.settings.max_grad_norm:
            return gradient
        clip = optax.clip_by_global_norm(self.settings.max_grad_norm)
        return jax.tree.map(
            lambda network: clip.update(network, optax.EmptyState())[0],
            gradient,
            is_leaf=lambda node: isinstance(node, Network),
        )


def act_discretely(
    model: DiscreteModel, observation: Observation, mask: Mask, how: Exploration, boltzmann: bool
) -> Acted:
    legal = model.legal(mask)
    preferences = mask_illegal(model.preferences(model.inputs(observation)), legal)
    p = softmax(preferences / how.temperature) if boltzmann else behaviors.greedy(preferences)
    p = behaviors.with_random_actions(p, how.epsilon, legal)
    action = behaviors.draw(p, how.noise)
    return Acted(action, entropy(p), action == preferences.argmax(-1))


def steps_left_loss(
    model: Model, estimate: Valuation, batch: Batch | Lesson
) -> Float[Array, " batch"] | float:
    """The squared error of the steps left, in units of the horizon."""
    if model.units is None or estimate.steps_left is None or not isinstance(batch, Lesson):
        return 0.0
    horizon = jnp.maximum(jax.lax.stop_gradient(model.units.horizon.steps), 1)
    return ((batch.target.steps_left - estimate.steps_left) / horizon) ** 2


def of_action(values: Float[Array, "actions ..."], action: Array) -> Float[Array, "..."]:
    """values[action], with a gradient that is a select and not a slow scatter."""
    chosen = (jnp.arange(len(values)) == action).reshape(-1, *[1] * (values.ndim - 1))
    return jnp.where(chosen, values, 0).sum(0)


def _trained(model: Model) -> dict[str, Any]:
    return {"critics": model.critics, "actor": model.actor, "log_alpha": model.log_alpha}


def _zeros(like: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.zeros(like.shape, like.dtype)

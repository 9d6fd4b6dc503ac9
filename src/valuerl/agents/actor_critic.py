"""What actor-critics share, and what the soft ones do."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from pydantic import Field

from valuerl.agents.algorithm import Algorithm, Condition
from valuerl.agents.learning import Losses, Now, PerSample, State
from valuerl.agents.models import Acted, Exploration, Model, Valuation
from valuerl.agents.traces import steps_left_loss
from valuerl.arrays import Array
from valuerl.networks.heads import td_loss
from valuerl.networks.pytree import when
from valuerl.settings.schema import Positive, Real, Size, setting


class ActorCritic(Algorithm):
    critics: Size = setting(1, "Critics, each from weights of its own.", le=16)

    defaults: ClassVar = {"scale_rewards": True}

    @property
    def most_entropy(self) -> float:
        """Of uniformly random actions. Where they are mixed, of the amounts."""
        actions = self.spaces.actions
        if actions.kind == "discrete":
            return math.log(actions.size)
        return actions.amounts.size * math.log(2)

    def entropy_faults(self, target: float) -> Iterator[str]:
        if target > (most := self.most_entropy):
            yield f"No policy reaches target_entropy {target}: the most is {most:.3f}."

    def acting_model(self, model: Model, round_number: int, rng: np.random.Generator) -> Model:
        """Each array that a call takes costs time at every step."""
        return replace(model, critics=())

    def regress(
        self, model: Model, batch: Any, taken: list[Valuation], target: PerSample
    ) -> Losses:
        """The critics' losses, from what each says of the batch's actions."""
        errors = stop_gradient(target)[None] - jnp.stack([one.centred for one in taken])
        q = model.uncentred(taken[0]._replace(centred=target - errors.mean(0)))
        other = sum(steps_left_loss(model, one, batch) for one in taken)
        return Losses(td_loss(errors, self.settings.loss).sum(0), q, abs(errors).mean(0), other)


class DelayedActorCritic(ActorCritic):
    """`loss` trains the critics alone. Each part has an optimiser of its own."""

    policy_delay: Size = setting(2, "Updates of the critics for each of the actor and the targets.")

    @abstractmethod
    def update_actor(self, state: State, batch: Any, now: Now) -> State:
        """One step of the actor, and of the target networks."""

    def with_optimizers(self, model: Model, *parts: str) -> State:
        optimizers = {part: self.optimizer.init(getattr(model, part)) for part in parts}
        return State(model, model.critics, optimizers)

    def update(self, state: State, batch: Any, now: Now) -> tuple[State, Losses]:
        def of_critics(model: Model) -> tuple[Array, Losses]:
            losses = self.loss(state._replace(model=model), batch, now)
            return self.total(model, losses, batch.weight), losses

        learned, losses = self.step(state, "critics", of_critics, now)
        is_due = ((now.number + 1) % self.policy_delay == 0) | now.copy_target
        return when(is_due, lambda state: self.update_actor(state, batch, now), learned), losses

    def step(self, state: State, part: str, loss: Any, now: Now) -> tuple[State, Any]:
        """Trains one part of the model. `loss` takes the model, and gives a pair."""
        weights, optimizer, more = self.optimizer.descend(
            lambda weights: loss(replace(state.model, **{part: weights})),
            getattr(state.model, part),
            state.optimizer[part],
            now.learning_rate,
        )
        model = replace(state.model, **{part: weights})
        return state._replace(model=model, optimizer=state.optimizer | {part: optimizer}), more


class SoftActorCritic(ActorCritic):
    alpha: Annotated[Real, Field(ge=1e-12)] | Literal["auto"] = setting(
        0.2, "The entropy weight α. `auto` learns it."
    )
    alpha_start: Positive = setting(
        0.2, "Where a learned α starts. It counts in typical rewards with scale_rewards."
    )
    target_entropy: Real = setting(
        0.0, "What a learned α aims at. Default: 0.3 log|A|, or −1 for each Box dimension."
    )

    def conditions(self) -> Iterator[Condition]:
        yield from super().conditions()
        yield "alpha_start target_entropy", self.alpha == "auto", "with alpha auto"

    def faults(self) -> Iterator[str]:
        if self.alpha == "auto":
            yield from self.entropy_faults(self.target_entropy)

    def architecture_parts(self) -> dict[str, Any]:
        return {"soft": True, "learned_alpha": self.alpha == "auto"}

    @property
    def first_alpha(self) -> float:
        return self.alpha_start if self.alpha == "auto" else self.alpha

    @property
    def fixed_alpha(self) -> float:
        return 0.0 if self.alpha == "auto" else self.alpha

    def steered(
        self, model: Model, critics: Losses, value: PerSample, excess_entropy: PerSample
    ) -> Losses:
        """Beside the critics' losses, the actor maximises V(s), and α steers the entropy."""
        other = critics.other - value / stop_gradient(model.scale)
        if self.alpha == "auto":
            other += model.log_alpha * stop_gradient(excess_entropy)
        return critics._replace(other=other)


def unless_warming_up(action: Array, entropy: PerSample | float, how: Exploration) -> Acted:
    """During the warm-up, a uniformly random action in the Box takes this one's place."""
    warming_up, uniform = how.epsilon == 1, jax.lax.erf(how.noise / math.sqrt(2))
    return Acted(
        jnp.where(warming_up, uniform, action),
        jnp.where(warming_up[:, 0], action.shape[1] * math.log(2), entropy),
    )

"""What the algorithms that act on Q-values share: their model, and how they explore."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
from jaxtyping import Float

from valuerl.agents.algorithm import Algorithm, Condition, Steps
from valuerl.agents.models import (
    Acted,
    Architecture,
    DiscreteModel,
    Exploration,
    MakeNetwork,
    Model,
    Valuation,
)
from valuerl.arrays import Array, Mask, Observation
from valuerl.equations import linear, mask_illegal, narrowed
from valuerl.networks.heads import Head, ScalarHead, duel
from valuerl.networks.inputs import Inputs
from valuerl.networks.network import Network
from valuerl.networks.pytree import pytree, static
from valuerl.settings.recipes import OfBudget, Recipe
from valuerl.settings.schema import Count, Positive, Share, Weight, setting

COLDEST = 1e-6  # A temperature that is as good as greedy, in typical rewards.


@dataclass(frozen=True, kw_only=True)
class QArchitecture(Architecture):
    head: Head = ScalarHead("squared")  # noqa: RUF009 (It is frozen.)
    dueling: bool = False
    noisy: bool = False
    share_parts: bool = False
    advantage_learning: float = 0.0  # The networks widen the gaps between actions by 1/(1 − this).


@pytree
class QModel(DiscreteModel):
    """Its critics are the members of an ensemble."""

    architecture: QArchitecture = static()

    @classmethod
    def create_networks(
        cls, a: QArchitecture, network: MakeNetwork, rng: np.random.Generator
    ) -> dict[str, Any]:
        outputs = (a.spaces.actions.size + a.dueling) * a.head.atoms + a.center_rewards
        outputs += a.share_parts * a.spaces.choices.width
        return {"critics": tuple(network(outputs, noisy=a.noisy) for _ in range(a.critics))}

    def members(self) -> list[Self]:
        if len(self.critics) == 1:
            return [self]
        alone = replace(self.architecture, critics=1)
        return [replace(self, architecture=alone, critics=(one,)) for one in self.critics]

    def outputs(self, critic: Network, inputs: Inputs) -> Valuation:
        """With `centred` as [batch, actions, atoms]."""
        flat, steps_left = self.estimate(critic, inputs)
        if self.architecture.spaces.choices.factored:
            return Valuation(self._of_parts(flat)[..., None], steps_left)
        if self.architecture.share_parts:
            flat = self._with_shared(flat)
        outputs = flat.reshape(flat.shape[0], -1, self.architecture.head.atoms)
        if self.architecture.dueling:
            outputs = duel(outputs, self.real_actions)
        return Valuation(outputs, steps_left)

    def _with_shared(self, flat: Float[Array, "batch outputs"]) -> Float[Array, "batch rows"]:
        """Q(s, a) = Σᵢ Qᵢ(s, aᵢ) + J(s, a). The rarer a combination, the slower its own J moves."""
        actions = self.architecture.spaces.choices
        first, last = int(self.architecture.dueling), flat.shape[1] - actions.width
        members = actions.membership
        q = flat[:, last:] @ members + flat[:, first:last] * (actions.width / actions.size) ** 0.5
        return flat.__array_namespace__().concatenate([flat[:, :1], q], 1) if first else q

    def _of_parts(self, flat: Float[Array, "batch outputs"]) -> Float[Array, "batch parts choices"]:
        """Q(s, a) = Σᵢ Qᵢ(s, aᵢ). With dueling, each part has an equal share of V."""
        actions, dueling = self.architecture.spaces.choices, self.architecture.dueling
        parts, real = len(actions.sizes), actions.legal(None)
        # Each part's weights move at the optimiser's pace, and their errors add up.
        q = actions.by_part(flat[:, int(dueling) :]) * parts**-0.5
        if not dueling:
            return q
        total = (q if real is None else q * real).sum(-1, keepdims=True)
        return q + (flat[:, :1, None] / parts - total / np.array([actions.sizes], "f4")[..., None])

    def q_values(self, inputs: Inputs, *action: Array) -> Float[Array, "batch actions"]:
        """If factored, for each choice of each part, with the other parts at their best."""
        actions, values = self.architecture.spaces.choices, self.values(inputs)
        if actions.factored:
            best = values.centred.max(-1, keepdims=True)
            each = values.centred - best + best.sum(1, keepdims=True)
            values = values._replace(centred=actions.by_flag(each))
        return self.uncentred(values)

    def values(self, inputs: Inputs, *action: Array) -> Valuation:
        each = [self.outputs(critic, inputs) for critic in self.critics]
        first, *others = (self.architecture.head.mean(one.centred) for one in each)
        q = sum(others, first) / len(each) if others else first
        q = q if self.real_actions is None else mask_illegal(q, self.legal(None))
        return Valuation(narrowed(q, self.architecture.advantage_learning), each[0].steps_left)


class QLearning(Algorithm):
    behavior: Literal["epsilon-greedy", "boltzmann"] = setting("epsilon-greedy", "How it explores.")
    epsilon_final: Share = setting(0.0, "ε falls linearly from 1 to this.")
    tie_temperature: Weight = setting(
        0.0, "Lets ε-greedy try actions that nearly tie with the best. In deviations of the reward."
    )
    temperature_start: Positive = setting(
        1.0, "The first Boltzmann temperature. Default: the final one."
    )
    temperature_final: Positive = setting(
        1.0, "The last Boltzmann temperature. Default: softq's alpha, or else 1."
    )
    exploration_steps: Count = setting(0, "Steps over which ε or the temperature falls.")
    dueling: bool = setting(False, "Q as a state value plus centred advantages.")

    learns: ClassVar[type[Model]] = QModel
    defaults: ClassVar = {
        "scale_rewards": True,
        "epsilon_final": 0.05,
        "exploration_steps": OfBudget(0.2),
        "tabular": {"exploration_steps": OfBudget(0.5)},
        "image": {"epsilon_final": 0.01, "exploration_steps": OfBudget(0.1)},
    }

    def implied(self, chosen: Collection[str]) -> Recipe:
        return {"temperature_start": self.temperature_final}

    def conditions(self) -> Iterator[Condition]:
        yield from super().conditions()
        greedy = self.behavior == "epsilon-greedy"
        cooling = self.temperature_start != self.temperature_final
        yield "epsilon_final tie_temperature", greedy, "with behavior epsilon-greedy"
        yield "tie_temperature", self.settings.scale_rewards, "with scale_rewards"
        yield "temperature_start temperature_final", not greedy, "with behavior boltzmann"
        yield "exploration_steps", greedy or cooling, "when ε or the temperature changes"

    def architecture_parts(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon_final}

    @property
    def can_pad(self) -> bool:
        """A subclass from elsewhere may count the actions, or read those that are not legal."""
        return type(self).__module__.startswith("valuerl.")

    def exploration_at(self, steps: Steps) -> tuple[Steps, Steps]:
        first, span = float(self.behavior == "epsilon-greedy"), self.exploration_steps
        return (
            linear(first, self.epsilon_final, span, steps),
            linear(self.temperature_start, self.temperature_final, span, steps),
        )

    def act(self, model: Any, observation: Observation, mask: Mask, how: Exploration) -> Acted:
        if self.behavior == "epsilon-greedy":
            how = how._replace(temperature=self._among_ties(model, len(how.noise)))
        return model.explore(model.preferences(model.inputs(observation)), mask, how)

    def _among_ties(self, model: Any, envs: int) -> Float[Array, "envs 1"] | None:
        """Noisy rewards need many tries of the contenders, and ε spends its tries on all alike."""
        if not self.tie_temperature:
            return None
        shares = np.linspace(0, 1, envs, dtype=np.float32)[:, None]
        return shares * self.tie_temperature * model.units.deviation + COLDEST * model.scale

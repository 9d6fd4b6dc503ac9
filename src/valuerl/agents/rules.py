"""The built-in rules, and the names for combinations of their parts."""

from collections.abc import Collection, Iterator
from typing import ClassVar

from jaxtyping import Float

from valuerl.agents.algorithm import Condition
from valuerl.agents.rule import Rule, Values
from valuerl.arrays import Array
from valuerl.equations import double_value, kl_divergence, soft_value
from valuerl.settings.recipes import Recipe
from valuerl.settings.schema import Positive, Real, Size, Weight, setting


class DQN(Rule):
    values_the_best: ClassVar = True

    def value(self, q: Values) -> Float[Array, ""]:
        return q.target.max()


class DoubleDQN(Rule):
    values_the_best: ClassVar = True

    def value(self, q: Values) -> Float[Array, ""]:
        return double_value(q.online, q.target)


class SoftQ(Rule):
    alpha: Real = setting(0.2, "The entropy weight α.", ge=1e-12)

    defaults: ClassVar = {"behavior": "boltzmann"}

    def implied(self, chosen: Collection[str]) -> Recipe:
        final = self.temperature_final if "temperature_final" in chosen else self.alpha
        return super().implied(chosen) | {"temperature_start": final, "temperature_final": final}

    def value(self, q: Values) -> Float[Array, ""]:
        return soft_value(q.target, self.alpha)

    def entropy_weight(self) -> float:
        return self.alpha


class MutualDDQN(Rule):
    members: Size = setting(2, "Networks that learn together.", ge=2, le=32)
    mean_td: bool = setting(True, "Bootstrap from the mean of the members' targets.")
    kl_weight: Weight = setting(1.0, "Weight of the KL to the other members; 0 for none.")
    kl_temperature: Positive = setting(1.0, "Temperature of the softmax in the KL.")

    def conditions(self) -> Iterator[Condition]:
        yield from super().conditions()
        yield "kl_temperature", self.kl_weight > 0, "with a kl_weight above 0"

    def value(self, q: Values) -> Float[Array, ""]:
        return double_value(q.online, q.targets.mean(0) if self.mean_td else q.target)

    def extra_loss(self, q: Values, action: Array) -> Float[Array, ""] | float:
        if not self.kl_weight:
            return 0.0
        kl = kl_divergence(q.peers / self.kl_temperature, q.online[None] / self.kl_temperature)
        return self.kl_weight * kl.mean()


class Rainbow(DoubleDQN):
    defaults: ClassVar = {
        "dueling": True,
        "n_step": 3,
        "prioritized": True,
        "noisy": True,
        "distribution": "categorical",
        "epsilon_final": 0.0,
        "exploration_steps": 0,
    }


class QuantileDQN(DQN):
    defaults: ClassVar = {"distribution": "quantile", "atoms": 32}


class Munchausen(SoftQ):
    defaults: ClassVar = {"munchausen": 0.9, "alpha": 0.03}

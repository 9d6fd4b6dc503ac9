"""Rules: what tells one Q-learning algorithm from another."""

from abc import abstractmethod
from typing import NamedTuple

from jaxtyping import Bool, Float
from pydantic import BaseModel, ConfigDict, Field

from valuerl.arrays import Array
from valuerl.equations import double_value, kl_divergence, soft_value
from valuerl.errors import UsageError, unknown
from valuerl.imports import import_user_module


class Values(NamedTuple):
    """The Q-values of one state. Illegal actions hold −1e20, so max and softmax ignore them."""

    online: Float[Array, " actions"]  # From the network that is learning.
    target: Float[Array, " actions"]  # From its target network.
    peers: Float[Array, "members-1 actions"]  # From the other members' online networks.
    targets: Float[Array, "members actions"]  # From every member's target network.
    legal: Bool[Array, " actions"]


class Rule(BaseModel):
    """Subclass this to write a variant. Its fields become settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @abstractmethod
    def value(self, q: Values) -> Float[Array, ""]:
        """V(s′), in the target r + d · V(s′). No gradient flows through it."""

    def extra_loss(self, q: Values, action: Array) -> Float[Array, ""] | float:
        """Added to the TD loss of the state s. Gradients flow through `q.online` alone."""
        return 0.0

    def entropy_weight(self) -> float | None:
        """α, if the values are those of the soft policy softmax(Q/α)."""
        return None


class DQN(Rule):
    def value(self, q: Values) -> Float[Array, ""]:
        return q.target.max()


class DoubleDQN(Rule):
    def value(self, q: Values) -> Float[Array, ""]:
        return double_value(q.online, q.target)


class SoftQ(Rule):
    alpha: float = Field(0.2, gt=0)

    def value(self, q: Values) -> Float[Array, ""]:
        return soft_value(q.target, self.alpha)

    def entropy_weight(self) -> float:
        return self.alpha


class MutualDDQN(Rule):
    members: int = Field(2, ge=2)
    mean_td: bool = True
    kl_weight: float = Field(1.0, ge=0)
    kl_temperature: float = Field(1.0, gt=0)

    def value(self, q: Values) -> Float[Array, ""]:
        return double_value(q.online, q.targets.mean(0) if self.mean_td else q.target)

    def extra_loss(self, q: Values, action: Array) -> Float[Array, ""] | float:
        if not self.kl_weight:
            return 0.0
        kl = kl_divergence(q.peers / self.kl_temperature, q.online[None] / self.kl_temperature)
        return self.kl_weight * kl.mean()


RULES: dict[str, type[Rule]] = {
    "dqn": DQN,
    "ddqn": DoubleDQN,
    "softq": SoftQ,
    "mutual-ddqn": MutualDDQN,
}


def import_rule(reference: str) -> type[Rule]:
    """The rule that `my_module:MyRule` names."""
    module, _, name = reference.partition(":")
    members = vars(import_user_module(module))
    rules = {key: value for key, value in members.items() if is_rule(value)}
    if name in rules:
        return rules[name]
    if name in members:
        raise UsageError(f"{reference} must subclass valuerl.Rule and define `value`.")
    raise unknown(f"rule in {module}:", name, rules)


def is_rule(candidate: object) -> bool:
    return (
        isinstance(candidate, type)
        and issubclass(candidate, Rule)
        and not candidate.__abstractmethods__
    )

"""What a Q-network's outputs mean: a value, quantiles, or a categorical distribution.

A head's `loss` takes one transition. The target is `reward + discount · Z′`, where Z′ has the mean
`value` and the shape of `successors` mixed by `weights`. It returns the loss, and the size of the
error for prioritised replay.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from valuerl import equations
from valuerl.arrays import Array

Outputs = Float[Array, "*batch atoms"]
Scalar = Float[Array, ""]


class Target(NamedTuple):
    reward: Scalar
    discount: Scalar
    value: Scalar
    successors: Float[Array, "choices atoms"]
    weights: Float[Array, " choices"]


def td_loss(error: Float[Array, "*batch"], kind: str) -> Float[Array, "*batch"]:
    if kind == "huber":
        return equations.huber(error)
    return error**2 / 2 if kind == "half-squared" else error**2


def duel(
    outputs: Float[Array, "batch rows atoms"], real: Bool[Array, " actions"] | None = None
) -> Float[Array, "batch rows-1 atoms"]:
    """Q = V + A − mean A, where the first row is V. The mean is over the `real` actions."""
    value, advantage = outputs[:, :1], outputs[:, 1:]
    if real is None:
        return advantage + (value - advantage.sum(1, keepdims=True) / advantage.shape[1])
    return advantage + (value - advantage.mean(1, keepdims=True, where=real[None, :, None]))


@dataclass(frozen=True)
class ScalarHead:
    td_loss: str
    atoms: Literal[1] = 1
    kind: Literal["scalar"] = "scalar"

    def mean(self, outputs: Outputs) -> Float[Array, "*batch"]:
        return outputs[..., 0]

    def loss(self, outputs: Float[Array, "1"], target: Target) -> tuple[Scalar, Scalar]:
        error = target.reward + target.discount * target.value - outputs[0]
        return td_loss(error, self.td_loss), abs(error)


@dataclass(frozen=True)
class QuantileHead:
    atoms: int
    kind: Literal["quantile"] = "quantile"

    def mean(self, outputs: Outputs) -> Float[Array, "*batch"]:
        return outputs.mean(-1)

    def loss(self, outputs: Float[Array, " atoms"], target: Target) -> tuple[Scalar, Scalar]:
        quantiles = target.weights @ target.successors
        quantiles += target.value - quantiles.mean()
        targets = target.reward + target.discount * quantiles
        loss = equations.quantile_loss(outputs, equations.midpoints(self.atoms), targets)
        return loss, loss


@dataclass(frozen=True)
class CategoricalHead:
    atoms: int
    low: float
    high: float
    spacing: Literal["even", "log"] = "even"
    kind: Literal["categorical"] = "categorical"

    @cached_property
    def support(self) -> Float[np.ndarray, " atoms"]:
        if self.spacing == "even":
            return np.linspace(self.low, self.high, self.atoms, dtype=np.float32)
        # Even near 0, and in equal ratios far from it.
        squeezed = np.linspace(np.arcsinh(self.low), np.arcsinh(self.high), self.atoms)
        return np.sinh(squeezed).astype(np.float32)

    def mean(self, outputs: Outputs) -> Float[Array, "*batch"]:
        return equations.softmax(outputs) @ self.support

    def loss(self, outputs: Float[Array, " atoms"], target: Target) -> tuple[Scalar, Scalar]:
        masses = target.weights @ equations.softmax(target.successors)
        points = self.support + (target.value - masses @ self.support)
        wanted = equations.project(target.reward + target.discount * points, masses, self.support)
        cross_entropy = -wanted @ equations.log_softmax(outputs)
        return cross_entropy, abs(cross_entropy - equations.entropy(wanted))


Head = ScalarHead | QuantileHead | CategoricalHead

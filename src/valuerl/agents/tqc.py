"""TQC: SAC with quantile critics, whose pooled target loses its highest quantiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from valuerl.agents.algorithm import Condition
from valuerl.agents.learning import Losses
from valuerl.agents.models import Actions, Architecture, Valuation
from valuerl.agents.sac import SAC, GaussianActorCritic
from valuerl.arrays import Array
from valuerl.equations import midpoints, quantile_loss, truncation_weights
from valuerl.networks.inputs import Inputs
from valuerl.networks.network import Network
from valuerl.networks.pytree import pytree, static
from valuerl.replay.windows import Batch
from valuerl.settings.schema import Count, Size, setting


@dataclass(frozen=True, kw_only=True)
class QuantileArchitecture(Architecture):
    atoms: int


@pytree
class QuantileActorCritic(GaussianActorCritic):
    """Q is the mean of all quantiles of all critics. Only the target is truncated."""

    architecture: QuantileArchitecture = static()

    @classmethod
    def critic_outputs(cls, a: QuantileArchitecture) -> int:
        return a.atoms

    def quantiles(self, inputs: Inputs, action: Actions) -> Float[Array, "batch critics*atoms"]:
        each = [self.estimate(critic, inputs, action).centred for critic in self.critics]
        return jnp.concatenate(each, -1)

    def judged_by(self, critic: Network, inputs: Inputs, action: Array) -> Valuation:
        return Valuation(self.estimate(critic, inputs, action).centred.mean(-1))

    def combined(self, values: list[Float[Array, " batch"]]) -> Float[Array, " batch"]:
        return sum(values) / len(values)


class TQC(SAC):
    atoms: Size = setting(25, "Quantiles of each critic.", ge=2, le=1000)
    dropped_atoms: Count = setting(2, "Of the target's highest quantiles, for each critic.")

    learns: ClassVar = QuantileActorCritic
    defaults: ClassVar = {"box": {"batch_size": 64}}

    def conditions(self) -> Iterator[Condition]:
        yield "trace loss", False, "without a distribution"
        yield from super().conditions()

    def faults(self) -> Iterator[str]:
        yield from super().faults()
        if self.dropped_atoms >= self.atoms:
            yield "dropped_atoms must be below atoms."

    @property
    def has_huber_loss(self) -> bool:
        return True

    def critic_loss(self, model: Any, judge: Any, batch: Batch, next_noise: Actions) -> Losses:
        """yⱼ = r + d · (zⱼ⁻(s′, a′) − α log π(a′|s′)), for the lowest of all the critics' z"""
        inputs, after = model.inputs(batch.observation), model.inputs(batch.next_observation)
        action, log_density = judge.sample(after, next_noise)
        values = judge.quantiles(after, action) - judge.alpha * log_density[:, None]
        targets = batch.reward[:, None] + batch.discount[:, None] * values
        quantiles = model.quantiles(inputs, batch.action)
        tau = np.tile(midpoints(self.atoms), self.critics)

        def of_one(quantiles: Array, targets: Array) -> Float[Array, ""]:
            weights = truncation_weights(targets, self.dropped_atoms * self.critics)
            return quantile_loss(quantiles, tau, targets, weights) / self.atoms

        td = jax.vmap(of_one)(quantiles, jax.lax.stop_gradient(targets))
        return Losses(td, quantiles.mean(-1), td)

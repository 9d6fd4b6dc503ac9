"""IQN: a network that gives any quantile of the return that it is asked for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float

from valuerl.agents.algorithm import Condition
from valuerl.agents.learning import Losses, Now, State, of_action
from valuerl.agents.models import Architecture, DiscreteModel, MakeNetwork, Valuation
from valuerl.agents.q_learning import QLearning
from valuerl.arrays import Array
from valuerl.equations import midpoints, quantile_loss
from valuerl.networks.heads import duel
from valuerl.networks.inputs import Inputs
from valuerl.networks.layers import Linear, relu
from valuerl.networks.network import Network
from valuerl.networks.pytree import pytree, static
from valuerl.replay.windows import Batch
from valuerl.settings.schema import Share, Size, setting

COSINES = 64
Levels = Float[Array, "#batch n"]


@dataclass(frozen=True, kw_only=True)
class ImplicitArchitecture(Architecture):
    acting_atoms: int
    cvar: float = 1.0
    dueling: bool = False


@pytree
class ImplicitNetwork(Network):
    embedding: Any = None

    def __call__(self, inputs: Inputs, *extra: Array) -> Float[Array, "batch n outputs"]:
        """Z_τ(s) = f(ψ(s) ⊙ φ(τ)), where f begins at the last hidden layer."""
        (tau,) = extra
        psi = self.through(self.features(inputs), slice(-1))
        angles = tau.reshape(-1, 1) * (np.pi * np.arange(COSINES, dtype=np.float32)[None])
        phi = relu(self.embedding(angles.__array_namespace__().cos(angles)))
        mixed = psi[:, None] * phi.reshape(*tau.shape, -1)
        z = self.output(self.through(mixed.reshape(-1, psi.shape[1]), slice(-1, None)))
        return z.reshape(-1, tau.shape[1], z.shape[1])


@pytree
class ImplicitModel(DiscreteModel):
    architecture: ImplicitArchitecture = static()

    @classmethod
    def create_networks(
        cls, a: ImplicitArchitecture, network: MakeNetwork, rng: np.random.Generator
    ) -> dict[str, Any]:
        plain = network(a.spaces.actions.size + a.dueling)
        width = len((plain.hidden or [plain.output])[-1].weight)
        embedding = Linear.create(rng, COSINES, width, noisy=False)
        return {"critics": (ImplicitNetwork(**vars(plain), embedding=embedding),)}

    def quantiles(self, inputs: Inputs, tau: Levels) -> Float[Array, "batch actions n"]:
        z = self.estimate(self.critics[0], inputs, tau).centred.transpose(0, 2, 1)
        return duel(z, self.real_actions) if self.architecture.dueling else z

    def mean_below(self, inputs: Inputs, share: float) -> Float[Array, "batch actions"]:
        """Over even levels, not random ones, so that a policy gives one answer to one question."""
        xp = self.critics[0].output.bias.__array_namespace__()
        tau = xp.asarray(share * midpoints(self.architecture.acting_atoms)[None])
        return self.quantiles(inputs, tau).mean(-1)

    def values(self, inputs: Inputs, *action: Array) -> Valuation:
        return Valuation(self.mean_below(inputs, 1.0))

    def preferences(self, inputs: Inputs) -> Float[Array, "batch actions"]:
        return self.mean_below(inputs, self.architecture.cvar)


class IQN(QLearning):
    atoms: Size = setting(8, "Random quantiles on each side of the loss.", le=1000)
    acting_atoms: Size = setting(32, "Quantiles whose mean is an action's value.", le=1000)
    cvar: Share = setting(1.0, "Acts by the mean of this lowest share of the returns.", gt=0)

    learns: ClassVar = ImplicitModel
    defaults: ClassVar = {
        "vector": {
            "batch_size": 64,
            "acting_atoms": 8,
            "n_step": 3,
            "gamma": 0.995,
            "normalize": True,
            "layer_norm": True,
        },
        "tabular": {"acting_atoms": 8},
    }

    def conditions(self) -> Iterator[Condition]:
        yield "loss", False, "without a distribution, which has its own loss"
        yield from super().conditions()

    @property
    def has_huber_loss(self) -> bool:
        return True

    def loss(self, state: State, batch: Batch, now: Now) -> Losses:
        """Σᵢ meanⱼ ρ_τᵢ(r + d · Z⁻_τ′ⱼ(s′, a*) − Z_τᵢ(s, a))"""
        model, judge = state.model, replace(state.model, critics=state.targets)
        tau, next_tau = jax.random.uniform(now.key, (2, len(batch.action), self.atoms))
        best = judge.best_action(batch.next_observation, batch.next_mask)
        after = judge.quantiles(model.inputs(batch.next_observation), next_tau)
        targets = batch.reward[:, None] + batch.discount[:, None] * jax.vmap(of_action)(after, best)
        z = jax.vmap(of_action)(model.quantiles(model.inputs(batch.observation), tau), batch.action)
        td = jax.vmap(quantile_loss)(z, tau, targets)
        return Losses(td, z.mean(-1), td)

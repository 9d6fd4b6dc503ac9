"""PQN: Q(λ) on fresh rollouts of many environments. LayerNorm stands in for a target network."""

from collections.abc import Collection, Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from valuerl.agents.algorithm import Condition
from valuerl.agents.learning import Lesson, Losses, Now, State, of_action
from valuerl.agents.models import Valuation
from valuerl.agents.q_learning import QLearning
from valuerl.arrays import Array, Mask, Observation
from valuerl.equations import mask_illegal, traced_returns
from valuerl.networks.heads import td_loss
from valuerl.replay.windows import Window
from valuerl.settings.recipes import OfBudget, Recipe
from valuerl.settings.schema import Size, setting

_FOR_IMAGES: Recipe = {"layer_norm_images": True, "epochs": 2, "trace": 0.65}


class PQN(QLearning):
    epochs: Size = setting(4, "Passes over each round's steps.", le=64)

    source: ClassVar = "rollout"
    defaults: ClassVar = {
        "optimizer": "radam",
        "loss": "half-squared",
        "max_grad_norm": 10,
        "layer_norm": True,
        "overlap": False,
        "warmup_steps": 0,
        "steps_per_update": None,
        "learning_rate_decay": 0.0,
        "trace": 0.9,
        "steps": 500_000,
        "num_envs": 32,
        "round_steps": 1024,
        "batch_size": 128,
        "grid": _FOR_IMAGES
        | {
            "steps": 2_000_000,
            "num_envs": 128,
            "round_steps": 4096,
            "exploration_steps": OfBudget(0.1),
        },
        "image": _FOR_IMAGES
        | {"steps": 10_000_000, "learning_rate": 2.5e-4, "adam_epsilon": 1e-8, "batch_size": 32},
    }

    def implied(self, chosen: Collection[str]) -> Recipe:
        return super().implied(chosen) | {"steps_per_update": self._steps_per_update}

    def conditions(self) -> Iterator[Condition]:
        yield "tau target_period", False, "with a target network"
        follows = self.settings.steps_per_update == self._steps_per_update
        yield "steps_per_update", follows, "with a replay. Here it is batch_size / epochs"
        yield from super().conditions()

    def faults(self) -> Iterator[str]:
        if self.settings.steps_per_update != self._steps_per_update:
            yield "Here steps_per_update is batch_size / epochs. Set those in its place."

    @property
    def _steps_per_update(self) -> float:
        return self.settings.batch_size / self.epochs

    def init(self, rng: np.random.Generator) -> State:
        return super().init(rng)._replace(targets=())

    def returns(self, state: State, window: Window, now: Now) -> Valuation:
        """Peng's Q(λ): Gₜ = rₜ + d · ((1 − λ) maxₐ Q(sₜ₊₁, a) + λ Gₜ₊₁)"""
        model: Any = state.model

        def best(observation: Observation, mask: Mask, action: Array) -> Array:
            q = model.q_values(model.inputs(observation))
            return mask_illegal(q, model.legal(mask)).max(-1)

        value, trace = window.at_states(best), self.settings.trace * window.real
        return Valuation(traced_returns(window.reward, window.discount, value, trace))

    def loss(self, state: State, batch: Lesson, now: Now) -> Losses:
        every = state.model.q_values(state.model.inputs(batch.observation))
        q = jax.vmap(of_action)(every, batch.action)
        return Losses(td_loss(batch.target.centred - q, self.settings.loss), q)

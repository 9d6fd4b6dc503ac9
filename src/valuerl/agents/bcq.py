"""Discrete BCQ (Fujimoto et al.): Q-learning among the actions that the log supports."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import jax
import numpy as np
from jaxtyping import Float
from pydantic import Field

from valuerl.agents.algorithm import Condition
from valuerl.agents.learning import Lesson, Losses, Now, State, of_parts
from valuerl.agents.models import MakeNetwork, Valuation
from valuerl.agents.q_learning import QArchitecture, QLearning, QModel
from valuerl.agents.traces import Appraisal, steps_left_loss, traced_targets
from valuerl.arrays import Array, Mask, Observation
from valuerl.behaviors import aligned
from valuerl.equations import log_softmax, mask_illegal
from valuerl.networks.heads import td_loss
from valuerl.networks.inputs import Inputs
from valuerl.networks.pytree import pytree, static
from valuerl.replay.windows import Batch, Window
from valuerl.settings.recipes import Recipe
from valuerl.settings.schema import Share, Weight, setting

USUAL = 3.0  # The largest square that an evenly spread feature has.
STRANGE = 4.0  # How fast caution grows beyond that.
WALL = 100.0  # In typical rewards. It is finite, since a mask may leave no supported action.


@dataclass(frozen=True, kw_only=True)
class SupportedArchitecture(QArchitecture):
    threshold: float = 1.0
    caution: float = 0.0


@pytree
class SupportedQModel(QModel):
    architecture: SupportedArchitecture = static()
    imitator: Any  # The logits of β(a|s), the behaviour in the log.

    @classmethod
    def create_networks(
        cls, a: QArchitecture, network: MakeNetwork, rng: np.random.Generator
    ) -> dict[str, Any]:
        imitator = network(a.spaces.actions.size)
        quiet = replace(imitator, output=jax.tree.map(np.zeros_like, imitator.output))
        return super().create_networks(a, network, rng) | {"imitator": quiet}

    def logits(self, inputs: Inputs) -> Float[Array, "batch actions"]:
        return self.architecture.spaces.choices.arranged(self.imitator(inputs))

    def preferences(self, inputs: Inputs) -> Float[Array, "batch actions"]:
        """Q + caution · log β, among the actions with β(a|s) / max β(·|s) ≥ threshold"""
        a, logits = self.architecture, self.logits(inputs)
        log_ratio = logits - logits.max(-1, keepdims=True)
        shortfall = logits.__array_namespace__().minimum(log_ratio - math.log(a.threshold), 0)
        caution = a.caution * (1 + STRANGE * aligned(self.strangeness(inputs), logits))
        q = (1 - a.advantage_learning) * self.outputs(self.critics[0], inputs).centred[..., 0]
        return q + self.scale * (caution * log_ratio + WALL * shortfall)

    def values(self, inputs: Inputs, *action: Array) -> Valuation:
        """Advantage learning has widened the gaps to the preferred action, not to the highest."""
        outputs, steps_left = self.outputs(self.critics[0], inputs)
        q, preferences = outputs[..., 0], self.preferences(inputs)
        is_preferred = preferences == preferences.max(-1, keepdims=True)
        chosen = mask_illegal(q, is_preferred).max(-1, keepdims=True)
        return Valuation(q + self.architecture.advantage_learning * (chosen - q), steps_left)

    def strangeness(self, inputs: Inputs) -> Float[Array, "batch 1"] | float:
        """How far the mean square of the standardised inputs exceeds what is usual.

        Few steps tell the values of such a state, and a policy that trusts them can stick in it.
        """
        if not self.architecture.normalize or not inputs.vectors:
            return 0.0
        squares = sum((x * x).sum(1, keepdims=True) for x in inputs.vectors)
        excess: Array = squares / sum(x.shape[1] for x in inputs.vectors) - USUAL
        return excess.__array_namespace__().maximum(excess, 0)


class BCQ(QLearning):
    threshold: Annotated[Share, Field(gt=0)] = setting(
        1.0, "How often the log must take an action, beside its favourite. Default: 0.04 / actions."
    )
    caution: Weight = setting(
        0.045, "Leans to the log's usual actions, and more in unusual states."
    )
    advantage_learning: Share = setting(
        0.0, "Widens the gaps between actions inside the network; 0 for none.", lt=1
    )

    learns: ClassVar = SupportedQModel
    defaults: ClassVar = {
        "dueling": True,
        "normalize": True,
        "layer_norm": True,
        "center_rewards": True,
        "trace": 0.4,
        "advantage_learning": 0.5,
        "n_step": 8,
        "tau": 1.0,
        "learning_rate_decay": 0.02,
        "vector": {"learning_rate": 2e-3},
        "image": {"normalize_images": True, "slim_images": True, "hidden": (256,)},
        "grid": {"normalize_images": True},
    }

    def implied(self, chosen: Collection[str]) -> Recipe:
        choices = self.spaces.choices
        most = max(choices.sizes) if choices.factored else choices.size
        is_narrow = self.spaces.width <= 4 and not self.settings.memory
        small = {"hidden": (64, 64)} if is_narrow else {}
        return super().implied(chosen) | small | {"threshold": 0.04 / most}

    def conditions(self) -> Iterator[Condition]:
        yield from super().conditions()
        yield "advantage_learning", self.keeps_centre, "with a trace above 0"

    @property
    def can_factor(self) -> bool:
        return True

    @property
    def can_pad(self) -> bool:
        return False  # Its imitator has an output for each action too, and no mask.

    @property
    def keeps_centre(self) -> bool:
        return self.settings.trace > 0

    def appraise(self, state: State, seen: Observation, mask: Mask, action: Array) -> Appraisal:
        """V(s) = Q⁻(s, a), for the best supported action a"""
        model: SupportedQModel = state.model
        # At tau 1 they are equal, and the compiler then makes one pass of the two.
        (judge,) = model.critics if self.settings.tau == 1 else state.targets
        q, steps_left = model.outputs(judge, model.inputs(seen))
        chosen, taken = (of_parts(q[..., 0], x) for x in (model.best_action(seen, mask), action))
        return Appraisal(Valuation(chosen, steps_left), chosen, taken)

    def returns(self, state: State, window: Window, now: Now) -> Valuation:
        appraisal = window.at_states(lambda *step: self.appraise(state, *step))
        trace = self.settings.trace, now.trace_tolerance, self.advantage_learning
        return traced_targets(state.model, window, appraisal, *trace)

    def loss(self, state: State, batch: Batch | Lesson, now: Now) -> Losses:
        """The TD loss, and the imitator's −log β(a|s)."""
        model: SupportedQModel = state.model
        if isinstance(batch, Lesson):
            target = batch.target.centred
        else:
            after = self.appraise(state, batch.next_observation, batch.next_mask, batch.action)
            target = batch.reward + batch.discount * jax.lax.stop_gradient(after.chosen)
        inputs = model.inputs(batch.observation)
        estimate = model.outputs(model.critics[0], inputs)
        q = of_parts(estimate.centred[..., 0], batch.action)
        logits = mask_illegal(model.logits(inputs), model.legal(None))
        surprise = -of_parts(log_softmax(logits), batch.action)
        return Losses(
            td_loss(target - q, self.settings.loss),
            model.uncentred(estimate._replace(centred=q)),
            abs(target - q),
            surprise + steps_left_loss(model, estimate, batch),
        )

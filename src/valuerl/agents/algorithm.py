"""What an algorithm is. The built-in ones use nothing that a user's can't."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from pydantic import BaseModel, ConfigDict

from valuerl.agents.learning import Losses, Now, PerSample, State
from valuerl.agents.models import Acted, Architecture, Exploration, Model, Valuation
from valuerl.agents.optimizers import Optimizer, blended
from valuerl.arrays import Array, Mask, Observation
from valuerl.networks.encoder import MakeEncoder
from valuerl.networks.network import Network
from valuerl.replay.windows import Window
from valuerl.settings.recipes import Recipe
from valuerl.settings.schema import Resolved
from valuerl.spaces.described import Spaces

Steps = Float[np.ndarray, " time"]
Condition = tuple[str, bool, str]  # Names of settings, whether they apply, and when they would.


@dataclass(frozen=True)
class Setup:
    """What a run gives its algorithm."""

    settings: Resolved
    spaces: Spaces
    optimizer: Optimizer
    family: str
    network: MakeEncoder | None = None
    observation_space: str | None = None


class Algorithm(BaseModel):
    """Subclass this, or a built-in algorithm. Its fields become settings.

    `act`, `update` and what they call are compiled, so they must be pure.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    learns: ClassVar[type[Model]]
    value_unit: ClassVar[float] = 1.0  # With scale_rewards, the rewards in one of a critic's units.
    source: ClassVar[Literal["replay", "rollout"]] = "replay"
    # For settings, on top of the parents'. A kind of task, as a key, holds more of them.
    defaults: ClassVar[Recipe] = {}
    _setup: Setup

    @property
    def settings(self) -> Resolved:
        """The settings that all algorithms share."""
        return self._setup.settings

    @property
    def spaces(self) -> Spaces:
        return self._setup.spaces

    @property
    def optimizer(self) -> Optimizer:
        return self._setup.optimizer

    # Settings

    def implied(self, chosen: Collection[str]) -> Recipe:
        """Defaults that follow from other settings. They yield to those that are `chosen`."""
        return {}

    def conditions(self) -> Iterator[Condition]:
        """A setting that doesn't apply is refused, and otherwise holds its field's default."""
        yield "trace", type(self).returns is not Algorithm.returns, "to algorithms with a trace"
        yield "trace_tolerance center_rewards", self.keeps_centre, "with a trace above 0"

    def faults(self) -> Iterator[str]:
        """Why these settings can't be used together."""
        yield from ()

    # The model

    @property
    def architecture(self) -> Architecture:
        """Each field is what `architecture_parts` says, or else the setting of its name."""
        kind = self.learns.architecture_class()
        given = {
            name: getattr(self._setup, name) for name in ("family", "spaces", "observation_space")
        }
        known = dict(self.settings) | dict(self) | given | self.architecture_parts()
        return kind(**{x.name: known[x.name] for x in fields(kind) if x.name in known})

    def architecture_parts(self) -> dict[str, Any]:
        return {}

    def create_network(self, rng: np.random.Generator, outputs: int, **options: Any) -> Network:
        """One more network like the model's. It takes `hidden=` and `extra_inputs=`."""
        return self.architecture.networks(rng, self._setup.network)(outputs, **options)

    def create_model(self, rng: np.random.Generator) -> Any:
        return self.learns.create(self.architecture, rng, self._setup.network, self.first_alpha)

    def init(self, rng: np.random.Generator) -> State:
        model = self.create_model(rng)
        return State(model, model.critics, self.optimizer.init(model.trained()))

    @property
    def first_alpha(self) -> float:
        return 1.0

    @property
    def fixed_alpha(self) -> float:
        """An entropy weight in the user's units, or 0. Values are at least that large."""
        return 0.0

    @property
    def has_members(self) -> bool:
        """Whether evaluation must pick the policy among the model's `members`."""
        return False

    @property
    def can_factor(self) -> bool:
        """Whether it takes actions as an index for each part, with values that add up."""
        return False

    @property
    def can_pad(self) -> bool:
        """Whether further outputs of its critics, which are never `legal`, change nothing."""
        return False

    @property
    def keeps_centre(self) -> bool:
        """Whether its returns are `traced_targets`, and its loss learns the steps left."""
        return False

    # Acting

    @abstractmethod
    def act(self, model: Any, observation: Observation, mask: Mask, how: Exploration) -> Acted:
        """For one observation of each environment."""

    def exploration_at(self, steps: Steps) -> tuple[Steps | float, Steps | float]:
        """ε and the temperature after the warm-up. This runs on the host."""
        return 0.0, 1.0

    def acting_model(self, model: Any, round_number: int, rng: np.random.Generator) -> Any:
        """The model that acts for a round. This runs on the host."""
        return model

    def carried(self) -> Any:
        """The arrays that acting begins each episode with, for one environment."""
        return None

    # Learning

    def noise_size(self, model: Any) -> int:
        """How many Gaussian numbers an update finds in `now.noise`. They cost less than a key."""
        return 0

    def rewards(self, state: State, window: Window) -> Float[Array, "time batch"]:
        return window.reward

    def batch_of(self, state: State, window: Window, weight: PerSample) -> Any:
        """What one update learns from, given a window of `n_step` steps for each sample."""
        return window.transitions(weight)

    def returns(self, state: State, window: Window, now: Now) -> Valuation:
        """With a trace: the target of each step, for a block of updates to learn as `Lesson`s.

        Here `now.noise` has a row for each of those updates.
        """
        raise NotImplementedError

    @abstractmethod
    def loss(self, state: State, batch: Any, now: Now) -> Losses:
        """Its gradient trains every network of the model."""

    def update(self, state: State, batch: Any, now: Now) -> tuple[State, Losses]:
        """One joint step of the model, and then of the target networks."""

        def objective(trained: dict[str, Any]) -> tuple[Float[Array, ""], Losses]:
            losses = self.loss(state._replace(model=replace(state.model, **trained)), batch, now)
            return self.total(state.model, losses, batch.weight), losses

        trained, optimizer, losses = self.optimizer.descend(
            objective, state.model.trained(), state.optimizer, now.learning_rate
        )
        model = replace(state.model, **trained)
        targets = state.targets and self.followed(state.targets, model.critics, now)
        return State(model, targets, optimizer, state.extra), losses

    def total(self, model: Model, losses: Losses, weight: PerSample) -> Float[Array, ""]:
        """One number, whose gradient has the same size in any units of the rewards."""
        scale = jax.lax.stop_gradient(model.scale)
        unit = scale * jnp.minimum(scale, 1) if self.has_huber_loss else scale**2
        return (weight * (losses.td + losses.other * unit)).mean() / unit

    @property
    def has_huber_loss(self) -> bool:
        """Such a loss is a square only below 1."""
        return self.settings.loss == "huber"

    def followed(self, targets: Any, online: Any, now: Now, pace: Any = 1) -> Any:
        """Target networks after one update, by `pace` × `tau` or by `target_period`."""
        if tau := self.settings.tau:
            return blended(targets, online, jnp.minimum(pace * tau, 1))
        return jax.lax.cond(now.copy_target, lambda: online, lambda: targets)

"""The acting half of a round, as both drivers see it."""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Float, Shaped

from valuerl.agents.agent import Acted, Agent, Exploration
from valuerl.agents.models import Mask, Model
from valuerl.arrays import Array, Observation
from valuerl.settings.resolve import Resolved
from valuerl.spaces.described import Step
from valuerl.training import schedules

# ε, the temperature and the noise of each environment, in one array: each transfer has a cost.
Dials = Float[Array, "time envs n"]


class Trajectory(NamedTuple):
    action: Shaped[np.ndarray, "time envs ..."]  # The one that led to the step.
    entropy: Float[np.ndarray, "time envs"]
    greedy: Bool[np.ndarray, "time envs"]
    steps: Step


class Collector(Protocol):
    def collect(self, actor: Model, dials: Dials, steps: int, key: np.ndarray) -> Trajectory: ...

    def snapshot(self) -> dict[str, np.ndarray]: ...

    def restore(self, snapshot: dict[str, np.ndarray], position: int) -> int:
        """Returns how many episodes could not be continued."""

    def restart(self, position: int) -> None:
        """Begin new episodes, from seeds that the run has not used."""


def set_dials(s: Resolved, actor: Model, steps: int, rng: np.random.Generator) -> Dials:
    clock = steps + np.arange(s.round_length, dtype=np.float64) * s.num_envs
    noise = actor.draw_noise(rng, s.round_length, s.num_envs)
    dials = np.empty((*noise.shape[:2], 2 + noise.shape[2]), np.float32)
    dials[..., 0] = schedules.epsilon(s, clock)[:, None]
    dials[..., 1] = schedules.temperature(s, clock)[:, None]
    dials[..., 2:] = noise
    return dials


def act(
    agent: Agent, actor: Model, observation: Observation, mask: Mask, dials: Float[Array, "envs n"]
) -> Acted:
    how = Exploration(dials[:, :1], dials[:, 1:2], dials[:, 2:])
    return agent.act(actor, observation, mask, how)

"""Beginning a run with a stored policy's weights."""

import math
import re
from dataclasses import fields, replace

import jax
import numpy as np

from valuerl.agents.learning import State
from valuerl.agents.models import Architecture, Model
from valuerl.errors import UsageError
from valuerl.networks.pytree import by_name, from_named, misfit, to_named

# The parts of an architecture that say nothing of what the weights mean.
FREE = {"family", "spaces", "observation_space", "network", "epsilon", "critics", "threshold"}
FREE |= {"caution", "memory_size", "clip_rewards", "learned_alpha", "forecasts"}


def with_weights(state: State, stored: Model) -> State:
    """Networks that only the new model has stay fresh, and further critics copy the stored ones."""
    old, new = stored.architecture, state.model.architecture
    for name in sorted({x.name for x in fields(old)} - FREE):
        if (before := getattr(old, name)) != (now := getattr(new, name, None)):
            raise UsageError(f"init needs {name} as the policy has it: {before}, not {now}.")
    arrays, fresh = to_named(_with_forecasts(stored, new)), by_name(state.model)

    def origin(name: str) -> str:
        return re.sub(r"^critics\.(\d+)", lambda x: f"critics.{int(x[1]) % old.critics}", name)

    if difference := misfit(arrays, {name: fresh[name] for name in fresh.keys() & arrays.keys()}):
        raise UsageError(f"init's policy doesn't fit this network or algorithm: {difference}.")
    model = from_named(state.model, {x: arrays.get(origin(x), fresh[x]) for x in fresh})
    # An algorithm's target networks are those that began as the very same object.
    twins = {id(getattr(state.model, x)): getattr(model, x) for x in state.model.trained()}
    extra = None if state.extra is None else twins.get(id(state.extra), state.extra)
    return State(model, state.targets and model.critics, state.optimizer, extra)


def _with_forecasts(stored: Model, new: Architecture) -> Model:
    """The outputs after a critic's value only help it learn, so they can go, or begin at zero."""
    before, now = (getattr(a, "forecasts", 0) for a in (stored.architecture, new))
    if before == now:
        return stored

    def resized(weights: np.ndarray) -> np.ndarray:
        value, _, steps_left = np.split(np.asarray(weights), [1, 1 + before], 1)
        return np.concatenate([value, np.zeros((len(value), now), value.dtype), steps_left], 1)

    critics = (replace(x, output=jax.tree.map(resized, x.output)) for x in stored.critics)
    return replace(stored, critics=tuple(critics))


def lengths_behind(stored: Model, gamma: float) -> tuple[int | None, int]:
    """A shortest terminated and a longest episode that give the policy's own horizon again."""
    if stored.units is None or not stored.architecture.center_rewards:
        return None, 0
    steps, ends = map(float, stored.units.horizon)
    if not steps:
        return 1, 2
    if gamma == 1:
        return round(steps) if ends else None, round(steps)
    left = 1 - steps * (1 - gamma)
    # Where the end is discounted to nothing, its place can't be told, and doesn't matter.
    return round(math.log(left, gamma)) if ends and left > 1e-3 else None, 0

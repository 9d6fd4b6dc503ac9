"""All that changes with the step count. Computed on the host, so it never forces a compilation."""

import math

import numpy as np
from jaxtyping import Float, Int

from valuerl.agents.algorithm import Algorithm
from valuerl.agents.learning import Now
from valuerl.equations import linear
from valuerl.settings.schema import Resolved

LAST_TOLERANCE = 0.02  # As a share of the first, so that a run ends on all but unbiased returns.
EASING_IN = 200  # Updates over which the rate rises, since a new optimiser's first steps are large.
SHORTEST_CUT = 50
UNCUT = 1 / 8  # Of the environments, so that a late reward is seen from the start.


def exploration(
    algorithm: Algorithm, steps: Float[np.ndarray, " time"]
) -> Float[np.ndarray, "time 2"]:
    """ε and the temperature."""
    epsilon, temperature = algorithm.exploration_at(steps)
    is_random = (steps < algorithm.settings.warmup_steps) & (algorithm.settings.init is None)
    epsilon = np.where(is_random, 1, epsilon)
    return np.stack(np.broadcast_arrays(epsilon, temperature), -1).astype(np.float32)


def overdue(s: Resolved, steps: int, lengths: Float[np.ndarray, " envs"]) -> Int[np.ndarray, " n"]:
    """The environments whose episodes `short_start` cuts now.

    A robot on its back would otherwise spend much of a young run there.
    """
    longest = max(SHORTEST_CUT, s.short_start * steps / s.num_envs) if s.short_start else np.inf
    return np.flatnonzero((lengths >= longest) & (np.arange(s.num_envs) >= UNCUT * s.num_envs))


def updates_due(s: Resolved, steps: int) -> int:
    # The small term keeps 3 / 0.1 from rounding down to 29.
    return max(0, math.floor((steps - s.warmup_steps) / s.steps_per_update + 1e-6))


def for_updates(
    s: Resolved, first: int, count: int, noise_size: int, rng: np.random.Generator
) -> Now:
    """A row for each update, as if at the step when it fell due, however the steps were batched."""
    numbers = first + np.arange(count + 1)
    steps = s.warmup_steps + (numbers + 1) * s.steps_per_update
    final_rate = s.learning_rate * s.learning_rate_decay
    rate = linear(s.learning_rate, final_rate, s.decay_steps, steps[:-1])
    return Now(
        number=numbers[:-1].astype(np.int32),
        learning_rate=rate * linear(0.0, 1.0, EASING_IN, numbers[1:] * 1.0) if s.init else rate,
        # A copy follows an update if a multiple of the period comes before the next one.
        copy_target=np.diff(np.ceil(steps / (s.target_period or np.inf))) > 0,
        trace_tolerance=s.trace_tolerance * linear(1.0, LAST_TOLERANCE, s.decay_steps, steps[:-1]),
        importance_exponent=linear(s.importance_exponent, 1.0, s.decay_steps, steps[:-1]),
        noise=rng.standard_normal((count, noise_size), np.float32),
        key_data=rng.integers(2**32, size=(count, 2), dtype=np.uint32),
    )

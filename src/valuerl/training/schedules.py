"""All that changes with the step count. Computed on the host, so it never forces a compilation."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from valuerl.settings.resolve import Resolved

Steps = Float[np.ndarray, " n"]
LAST_TOLERANCE = 0.02  # As a share of the first, so that a run ends on all but unbiased returns.


class UpdateSchedule(NamedTuple):
    learning_rate: Float[np.ndarray, " updates"]
    importance_exponent: Float[np.ndarray, " updates"]
    trace_tolerance: Float[np.ndarray, " updates"]
    copy_target: Bool[np.ndarray, " updates"]


def linear(start: float, end: float, duration: int, steps: Steps) -> Float[np.ndarray, " n"]:
    done = np.minimum(steps / duration, 1) if duration else np.ones(len(steps))
    return (start * (1 - done) + end * done).astype(np.float32)


def epsilon(s: Resolved, steps: Steps) -> Float[np.ndarray, " n"]:
    first = 1.0 if s.behavior == "epsilon-greedy" else 0.0
    scheduled = linear(first, s.epsilon_final, s.exploration_steps, steps)
    return np.where(steps < s.warmup_steps, np.float32(1), scheduled)


def temperature(s: Resolved, steps: Steps) -> Float[np.ndarray, " n"]:
    return linear(s.temperature_start, s.temperature_final, s.exploration_steps, steps)


def updates_due(s: Resolved, steps: int) -> int:
    # The small term keeps 3 / 0.1 from rounding down to 29.
    return max(0, math.floor((steps - s.warmup_steps) / s.steps_per_update + 1e-6))


def for_updates(s: Resolved, first: int, count: int) -> UpdateSchedule:
    """Each update runs as if at the step when it fell due, however the steps were batched."""
    steps = s.warmup_steps + (first + 1 + np.arange(count + 1)) * s.steps_per_update
    final_rate = s.learning_rate * s.learning_rate_decay
    return UpdateSchedule(
        learning_rate=linear(s.learning_rate, final_rate, s.decay_steps, steps[:-1]),
        importance_exponent=linear(s.importance_exponent, 1.0, s.decay_steps, steps[:-1]),
        trace_tolerance=s.trace_tolerance * linear(1, LAST_TOLERANCE, s.decay_steps, steps[:-1]),
        # A copy follows an update if a multiple of the period comes before the next one.
        copy_target=np.diff(np.ceil(steps / (s.target_period or np.inf))) > 0,
    )

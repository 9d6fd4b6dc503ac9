"""A budget that grows: for as long as the run improves, or because `resume` asks for more."""

from collections.abc import Mapping, Sequence

import numpy as np

from valuerl.settings.schema import Resolved

NOTABLE = 0.05  # The least gain that earns a longer run, as a share of all that it has gained.
Curve = Mapping[int, Sequence[float]]  # Returns, by the step at which they were seen.


def lengthened(s: Resolved, steps: int) -> Resolved:
    """What falls over the whole budget rises again, to where a fresh run of this length has it."""
    moves = steps > s.steps and s.decay_steps == s.steps and "decay_steps" in s.model_fields_set
    return s.model_copy(update={"steps": steps} | ({"decay_steps": steps} if moves else {}))


def doubled(s: Resolved) -> Resolved:
    """Evaluations keep their share of the time, so their periods double too."""
    longer = lengthened(s, min(2 * s.steps, s.steps_cap))
    return longer.model_copy(update={"eval_every": 2 * s.eval_every, "log_every": 2 * s.log_every})


def still_improves(s: Resolved, evaluations: Curve, episodes: Curve) -> bool:
    """Whether the later half of the run beat the earlier one, in evaluation or in training.

    Training's returns often rise first. A run with a `stop_score` gets one more doubling. The
    split lies between two evaluations, since each comes a little after its step.
    """
    split, tenth = 0.55 * s.steps / (1 if s.stop_score is None else 2), s.steps / 10
    tenths: dict[int, list[float]] = {}
    for step, returns in episodes.items():
        tenths.setdefault(round((step // tenth + 0.5) * tenth), []).extend(returns)
    return _rises(evaluations, split) or _rises(tenths, split)


def _rises(curve: Curve, split: float) -> bool:
    earlier, later = (
        [np.mean(returns) for step, returns in curve.items() if (step > split) == is_later]
        for is_later in (False, True)
    )
    if not earlier or not later:
        return False
    return bool(max(later) - max(earlier) > NOTABLE * (max(later) - min(earlier + later)))

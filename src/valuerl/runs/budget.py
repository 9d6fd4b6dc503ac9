"""A budget that grows: for as long as the run improves, or because `resume` asks for more."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from statistics import fmean

from valuerl.evaluation.verdict import standard_error
from valuerl.settings.schema import Resolved

NOTABLE = 0.05  # The least gain that earns a longer run, as a share of all that it has gained.
FIRST_EPISODES = 20
UNLIKELY = 1 / 40  # As a gain of two standard errors is, by luck alone.
Curve = Mapping[int, Sequence[float]]  # Returns, by the step at which they were seen.


def lengthened(s: Resolved, steps: int) -> Resolved:
    """What falls over the whole budget rises again, to where a fresh run of this length has it."""
    moves = steps > s.steps and s.decay_steps == s.steps and "decay_steps" in s.model_fields_set
    return s.model_copy(update={"steps": steps} | ({"decay_steps": steps} if moves else {}))


def doubled(s: Resolved) -> Resolved:
    """Evaluations keep their share of the time, so their periods double too."""
    longer = lengthened(s, min(2 * s.steps, s.steps_cap))
    return longer.model_copy(update={"eval_every": 2 * s.eval_every, "log_every": 2 * s.log_every})


def deserves_more(s: Resolved, evaluations: Curve, episodes: Curve) -> bool:
    """A flat curve is a plateau only once it has risen. Before that, it may be a slow start."""
    is_early = s.steps < s.patient_steps and not _has_learned(episodes)
    return is_early or still_improves(s, evaluations, episodes)


def _has_learned(episodes: Curve) -> bool:
    """Whether the later half of training's episodes beat its first ones by two standard errors."""
    returns = list(chain.from_iterable(episodes.values()))
    if not (half := len(returns) // 2):
        return True  # Episodes that don't end say nothing, so the evaluations decide.
    first, later = returns[: max(half // 10, min(half, FIRST_EPISODES))], returns[half:]
    return fmean(later) - fmean(first) > 2 * math.hypot(*map(standard_error, (first, later)))


def still_improves(s: Resolved, evaluations: Curve, episodes: Curve) -> bool:
    """Whether the later half of the run beat the earlier one, in evaluation or in training.

    Training's returns often rise first. A run with a `stop_score` gets one more doubling. The
    split lies between two evaluations, since each comes a little after its step.
    """
    split = 0.55 * s.steps / (1 if s.stop_score is None else 2)
    quarters: dict[int, list[float]] = {}  # By their middles. Shorter spans hold too few episodes.
    for step, returns in episodes.items():
        quarter = min(3, 4 * step // s.steps)
        quarters.setdefault((2 * quarter + 1) * s.steps // 8, []).extend(returns)
    # The first quarter of a long run has left the start far behind, and gains count from there.
    first = list(islice(chain.from_iterable(episodes.values()), FIRST_EPISODES))
    training = {0: first} | quarters if first else {}
    return _rises(evaluations, split, paired=True) or _rises(training, split, paired=False)


def _rises(curve: Curve, split: float, paired: bool) -> bool:
    """From the best before the split to the best after it, and by more than luck explains."""
    halves = [[x for step, x in curve.items() if (step > split) == late] for late in (False, True)]
    if not all(halves):
        return False
    earlier, later = (max(half, key=fmean) for half in halves)
    gained = fmean(later) - min(map(fmean, curve.values()))
    if paired:  # They played the same episodes.
        error = standard_error([b - a for a, b in zip(earlier, later, strict=True)])
    else:
        error = math.hypot(standard_error(earlier), standard_error(later))
    gain = fmean(later) - fmean(earlier)
    return gain > NOTABLE * gained and (gain > 2 * error or _lie_apart(*halves))


def _lie_apart(earlier: list[Sequence[float]], later: list[Sequence[float]]) -> bool:
    """Whether all the later points beat all the earlier. A few uneven episodes hide such a rise."""
    by_luck = 1 / math.comb(len(earlier) + len(later), len(later))
    return by_luck <= UNLIKELY and min(map(fmean, later)) > max(map(fmean, earlier))

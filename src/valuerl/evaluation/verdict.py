"""What a run's scores say of its learning. Scores that are compared share their episodes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from valuerl.evaluation.playing import Acting, Evaluator
from valuerl.evaluation.scores import Evaluation
from valuerl.figures import mean, number, to_its_precision
from valuerl.policy import Policy
from valuerl.seeds import Stream

Returns = Sequence[float]
NOTABLE = 0.1  # The least change worth a word, as a share of the gain over the random policy.
SECOND_LOOK = 0.1  # Of the run's steps, to spend where a few episodes can't tell.
MOST_EPISODES = 10_000
CONFIRMING = 1.7  # Standard errors: 95% on one side.


class Verdict(NamedTuple):
    kind: Literal["nothing", "unclear", "worse", "improving", "learned"]
    text: str


def is_clearly_worse(later: Returns, earlier: Returns) -> bool:
    """By more than a standard error: a later checkpoint has learned from more."""
    differences = np.subtract(later, earlier)
    return bool(differences.mean() < -standard_error(differences.tolist()))


def standard_error(sample: Returns) -> float:
    return float(np.std(sample, ddof=1)) / len(sample) ** 0.5 if len(sample) > 1 else 0


def wins_play_off(
    evaluator: Evaluator, later: Policy, earlier: Policy, episodes: int, seed: int, steps: int
) -> bool:
    """On new episodes, as many as the run can afford. A tie goes to the later policy."""

    def play(episodes: int) -> list[Evaluation]:
        each = (evaluator.play(x, episodes, seed, Stream.PLAY_OFF) for x in (later, earlier))
        return [Evaluation(tuple(played), "") for played in each]

    scores = play(episodes)
    if (affordable := _affordable(scores, steps)) > 2 * episodes:
        scores = play(affordable)
    return not is_clearly_worse(scores[0].returns, scores[1].returns)


def confirms(evaluator: Evaluator, policy: Policy, score: float, episodes: int, seed: int) -> bool:
    """Whether new episodes clearly reach the score. Some evaluation will by luck."""
    returns = [
        played.score for played in evaluator.play(policy, episodes, seed, Stream.CONFIRMATION)
    ]
    return float(np.mean(returns)) - CONFIRMING * standard_error(returns) >= score


def judge_run(
    evaluator: Evaluator,
    policy: Policy,
    final: Evaluation,
    curve: Mapping[int, Returns],
    seed: int,
    steps: int,
    last_is_best: bool,
) -> dict[str, Any]:
    """The entries of result.json that hold the random policy's returns and the verdict."""

    def play(episodes: int, acting: Acting) -> Evaluation:
        return Evaluation(tuple(evaluator.play(policy, episodes, seed, Stream.FINAL, acting)), "")

    episodes = len(final.episodes)
    random = play(episodes, "random")
    ours, theirs = final.returns, random.returns
    # Short episodes are cheap, and a rare reward needs many of them to show.
    affordable = _affordable([final, random], steps)
    if affordable > episodes and not mean(np.subtract(ours, theirs)).low > 0:
        ours, theirs = play(affordable, "greedy").returns, play(affordable, "random").returns
    kind, text = judge(ours, theirs, curve, steps, last_is_best)
    if len(ours) > episodes:
        scores = [to_its_precision(mean(np.array(x)))[0] for x in (ours, theirs)]
        text = "Over {:,} episodes it scores {}, and random actions {}. {}".format(
            len(ours), *scores, text
        )
    return {"random_returns": random.returns, "verdict": {"kind": kind, "text": text}}


def judge(
    policy: Returns,
    random: Returns,
    curve: Mapping[int, Returns],
    steps: int,
    last_is_best: bool = False,
) -> Verdict:
    """`curve` has the returns of each evaluation, by its step. A play-off may know better."""
    gain, more = mean(np.subtract(policy, random)), f"--steps {float(f'{3 * steps:.2g}'):.0f}"
    scores = {step: float(np.mean(returns)) for step, returns in curve.items()}
    points = np.array([*curve.values()], ndmin=2)
    notable = NOTABLE * abs(max(scores.values(), default=0) - np.mean(random))

    def rises(earlier: np.ndarray, later: np.ndarray, among: int = 1) -> bool:
        change = mean(later.mean(0) - earlier.mean(0), among)
        return bool(change.value > notable and change.low > 0)

    if gain.value <= 0 and len(policy) > 1:
        return Verdict(
            "nothing",
            "The run learned nothing: the policy does no better than random actions. Check that "
            "the observation holds what the decision needs (if earlier ones do, give --memory), "
            f"and that random play sometimes earns the reward. Then try {more}.",
        )
    if not gain.low > 0:
        return Verdict(
            "unclear",
            "The run may have learned nothing: these episodes can't tell the policy from random "
            f"actions. Try more --final-episodes, or {more}.",
        )
    best = max(scores, key=scores.__getitem__, default=None)
    if (
        best is not None
        and not last_is_best
        and rises(points[-1:], np.array([curve[best]]), len(curve))
    ):
        return Verdict(
            "worse",
            f"The run got worse: its evaluations fell from {number(scores[best])} at step "
            f"{best:,} to {number(points[-1].mean())} at the end. Try a lower --learning-rate, or "
            "a larger --replay-size.",
        )
    span = max(1, len(points) // 5)
    before = sorted(points[:-span], key=np.mean)[-span:]  # The best, so that a dip is no rise.
    if len(points) > 2 and rises(np.array(before), points[-span:]):
        return Verdict(
            "improving", f"The run was still improving when it ended. Train again with {more}."
        )
    levelled = ", and its evaluations were no longer clearly rising" if points[2:, 1:].size else ""
    return Verdict("learned", f"The policy beats random actions{levelled}.")


def _affordable(samples: list[Evaluation], steps: int) -> int:
    """How many episodes each of these policies may play."""
    cost = sum(np.mean(sample.lengths) for sample in samples)
    return min(int(SECOND_LOOK * steps / cost), MOST_EPISODES)

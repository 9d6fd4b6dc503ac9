"""The verdict on each of a study's questions, worked out anew from its seeds in their order.

A look rests on the same first seeds however they were trained, so no verdict depends on the workers
or on interruptions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Shaped

from valuerl.figures import Estimate, counted
from valuerl.reports.manifest import Design, Question
from valuerl.reports.measures import MEASURES, Measure
from valuerl.reports.results import Group, Results
from valuerl.reports.significance import LEVEL, Scores, difference, least_p

UNDECIDED = "undecided"
FEWEST_ALIKE_SEEDS = 29  # 95% of the time, they show a failure that strikes one seed in ten.


@dataclass(frozen=True)
class Decision:
    question: Question
    seeds: int  # Of each variant, at the last look.
    difference: Estimate  # The variant's mean, less that of the one it is set against.
    verdict: str = UNDECIDED
    waits_for: int | None = None  # The seeds of its next look, while it is open.

    @property
    def measure(self) -> Measure:
        return MEASURES[self.question.measure]


def decisions(results: Results) -> list[Decision]:
    if (design := results.design) is None:
        return []
    groups = {(group.env, group.variant): group for group in results.groups}
    ready = [q for q in design.questions if groups.keys() >= {*q.sides}]  # Or it awaits a winner.
    return [decide(q, design, *(groups[side] for side in q.sides)) for q in ready]


def decide(question: Question, design: Design, first: Group, second: Group) -> Decision:
    """A seed with no score holds the question up. To pass it over would favour the lucky ones."""
    measure, decision = MEASURES[question.measure], Decision(question, 0, Estimate())
    for seeds, level in zip(design.looks, design.levels, strict=True):
        groups = [group.finished_among(design.seeds[:seeds]) for group in (first, second)]
        is_whole = all(len(group.runs) == seeds for group in groups)
        sample = measure.sample(*groups) if is_whole else None
        if sample is None or min(map(len, sample)) < seeds:
            return replace(decision, waits_for=seeds)
        if first.shares_runs_with(second):
            return Decision(question, seeds, Estimate(0.0, 0.0, 0.0), "alike")
        gap, low, high = difference(*sample, level)
        ours, theirs = (scores if measure.higher_wins else -scores for scores in sample)
        said = str(verdict(ours, theirs, level, question.margin, design.looks[-1]))
        bounds = (float(low), float(high)) if np.isfinite(low) else ()
        decision = Decision(question, seeds, Estimate(float(gap), *bounds), said)
        if said != UNDECIDED:
            break
    return decision


def too_few_seeds(design: Design) -> Iterator[str]:
    """A warning, if even the last look could settle nothing."""
    if design.levels[-1] <= least_p(2 * design.looks[-1]):
        yield (
            f"{counted(design.looks[-1], 'seed')} can't settle "
            f"{counted(len(design.questions), 'question')}, however clear the scores. Allow more."
        )


def hasty_alikes(design: Design, found: list[Decision]) -> Iterator[str]:
    """A warning, if the study's last look came before the seeds that `alike` should have."""
    most = design.looks[-1]
    if most < FEWEST_ALIKE_SEEDS and any(d.verdict == "alike" and d.question.margin for d in found):
        yield (
            f"Alike after {counted(most, 'seed')} doesn't rule out a failure that strikes up to "
            f"{1 - LEVEL ** (1 / most):.0%} of seeds."
        )


def verdict(
    first: Scores, second: Scores, level: float, margin: float, most: int
) -> Shaped[np.ndarray, "*studies"]:
    """From the interval of the gain. One within the margin is neither better nor worse.

    Seeds that show fewer failures than is usual also show too little spread. So to be alike, the
    variants must stay so if either has one more seed, at the lowest or the highest score of both.
    """

    def within(a: Scores, b: Scores) -> Shaped[np.ndarray, "*studies"]:
        _, low, high = difference(a, b, level)
        return (-margin < low) & (high < margin)

    both = np.concatenate([first, second], axis=-1)
    close = within(first, second)
    alike = close & (first.shape[-1] >= min(FEWEST_ALIKE_SEEDS, most))
    for extreme in (both.min(axis=-1, keepdims=True), both.max(axis=-1, keepdims=True)):
        alike &= within(np.append(first, extreme, axis=-1), second)
        alike &= within(first, np.append(second, extreme, axis=-1))
    _, low, high = difference(first, second, level)
    said = ["alike", UNDECIDED, "better", "worse"]
    return np.select([alike, close, low > 0, high < 0], said, UNDECIDED)

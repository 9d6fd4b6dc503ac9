"""What a search asks of Optuna: the next settings to try, and which settings mattered.

Optuna keeps nothing. Each question gets a new study in memory, filled with the trials so far.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from valuerl.imports import import_extra
from valuerl.studies.tables import Range, Span

Point = dict[str, int | float]  # For each setting a number, or the place of a choice.
History = Sequence[tuple[Point, float]]  # Each trial, with a figure that is higher if it is better.
GOOD_SHARE = 0.25  # Of the trials. Optuna's tenth would rest the importances on four of forty.


class Space:
    def __init__(self, ranges: Mapping[str, Range], whole: Collection[str]) -> None:
        self.ranges = ranges
        self._optuna: Any = import_extra("optuna", "search")
        self._distributions = {name: self._of(x, name in whole) for name, x in ranges.items()}

    def values(self, point: Point) -> dict[str, Any]:
        return {
            name: point[name] if isinstance(x, Span) else x[int(point[name])]
            for name, x in self.ranges.items()
        }

    def suggest(self, history: History, seed: int) -> Point:
        sampler = self._optuna.samplers.TPESampler(seed=seed)
        with self._study(history, sampler) as study:
            point = study.ask(self._distributions).params
        return {name: _rounded(x, self.ranges[name]) for name, x in point.items()}

    def importance(self, history: History) -> dict[str, float]:
        """By PED-ANOVA, as shares, with the greatest first. Few trials give none."""
        if len({figure for _, figure in history}) * GOOD_SHARE < 2:
            return {}
        evaluator = self._optuna.importance.PedAnovaImportanceEvaluator(target_quantile=GOOD_SHARE)
        with self._study(history) as study:
            return self._optuna.importance.get_param_importances(study, evaluator=evaluator)

    def _of(self, given: Range, whole: bool) -> Any:
        kinds = self._optuna.distributions
        if not isinstance(given, Span):
            return kinds.CategoricalDistribution(range(len(given)))
        if whole:
            return kinds.IntDistribution(int(given.low), int(given.high), log=given.log)
        return kinds.FloatDistribution(given.low, given.high, log=given.log)

    @contextmanager
    def _study(self, history: History, sampler: Any = None) -> Iterator[Any]:
        optuna = self._optuna
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            study = optuna.create_study(direction="maximize", sampler=sampler)
            study.add_trials(
                optuna.create_trial(params=point, distributions=self._distributions, value=figure)
                for point, figure in history
            )
            yield study
        finally:
            optuna.logging.set_verbosity(verbosity)


def _rounded(value: int | float, given: Range) -> int | float:
    """To three digits of the range, so that the winner is as easy to type as to read."""
    if not isinstance(given, Span) or isinstance(value, int):
        return value
    scale = min(given.high - given.low, value if given.log else math.inf)
    return min(max(round(value, 2 - math.floor(math.log10(scale))), given.low), given.high)

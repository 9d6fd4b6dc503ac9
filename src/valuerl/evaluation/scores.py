"""The scores of a policy."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from valuerl import figures


class Played(NamedTuple):
    score: float
    clipped_score: float
    length: int
    capped: bool
    digest: int  # Of all that the environment answered.
    q_error: float  # Summed over the steps.
    q_steps: float  # Each step counts by the share of its return that was seen.
    q_visited: int
    tracked: dict[str, float] = {}  # noqa: RUF012 (Each key of `info`, summed over the steps.)

    def cells(self) -> tuple[Any, ...]:
        outcome = self.score, self.clipped_score, self.length, int(self.capped)
        q_bias = self.q_error / self.q_steps if self.q_steps else None
        return *outcome, q_bias, self.q_steps, self.q_visited, *self.tracked.values()


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Scores on whole episodes. Returns are raw unless their name says clipped."""

    episodes: tuple[Played, ...]
    protocol: str
    step: int | None = None  # Of training, when a run made this evaluation.
    name: str | None = None  # Of the baseline, if these are the scores of one.
    baseline: "Evaluation | None" = None  # Its scores on the same episodes, if one was given.

    @property
    def returns(self) -> list[float]:
        return [episode.score for episode in self.episodes]

    @property
    def clipped_returns(self) -> list[float]:
        return [episode.clipped_score for episode in self.episodes]

    @property
    def lengths(self) -> list[int]:
        return [episode.length for episode in self.episodes]

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def std_return(self) -> float:
        return float(np.std(self.returns))

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of the mean return. None from one episode."""
        return figures.mean(np.array(self.returns))[1:] if len(self.episodes) > 1 else None

    @property
    def distinct_episodes(self) -> int:
        """Fewer than the episodes where a task has few starts and little chance."""
        return len({episode.digest for episode in self.episodes})

    @property
    def mean_clipped_return(self) -> float:
        return float(np.mean(self.clipped_returns))

    @property
    def capped_episodes(self) -> int:
        """Episodes that evaluation had to cut, since the environment did not end them."""
        return sum(episode.capped for episode in self.episodes)

    @property
    def q_bias(self) -> float | None:
        """The mean of Q less the return that followed. None if no step's return is known."""
        steps = sum(episode.q_steps for episode in self.episodes)
        return sum(episode.q_error for episode in self.episodes) / steps if steps else None

    @property
    def q_bias_share(self) -> float:
        """The share of the returns behind `q_bias` that was seen, and not estimated."""
        steps = sum(episode.q_steps for episode in self.episodes)
        return steps / sum(episode.q_visited for episode in self.episodes)

    @property
    def tracked(self) -> dict[str, list[float]]:
        """Each tracked key of `info`, with its sum over each episode."""
        return {key: [x.tracked[key] for x in self.episodes] for key in self.episodes[0].tracked}

    @property
    def mean_tracked(self) -> dict[str, float]:
        return {key: float(np.mean(sums)) for key, sums in self.tracked.items()}

    @property
    def difference(self) -> figures.Estimate | None:
        """The mean gain over the baseline, episode by episode, with its 95% interval."""
        return self._gain_over(self.baseline) if self.baseline else None

    def _gain_over(self, other: "Evaluation") -> figures.Estimate:
        return figures.mean(np.subtract(self.returns, other.returns))

    def against(self, baseline: "Evaluation") -> dict[str, Any]:
        """The baseline's scores, and the paired difference."""
        gain = self._gain_over(baseline)
        interval = [gain.low, gain.high] if len(self.episodes) > 1 else None
        return baseline.to_dict() | {"difference": {"value": gain.value, "interval": interval}}

    def to_dict(self) -> dict[str, Any]:
        names = (
            "returns clipped_returns mean_return std_return interval mean_clipped_return q_bias "
            "q_bias_share capped_episodes distinct_episodes protocol"
        )
        names += " tracked mean_tracked" * bool(self.tracked) + " name" * bool(self.name)
        against = {"baseline": self.against(self.baseline)} if self.baseline else {}
        return {name: getattr(self, name) for name in names.split()} | against

    def rows(self) -> list[tuple[Any, ...]]:
        """As the logs hold them."""
        return [(number, *episode.cells()) for number, episode in enumerate(self.episodes)]

    def __repr__(self) -> str:
        shown = f"mean_return={self.mean_return:.4g}, q_bias={self.q_bias}"
        return f"Evaluation({shown}, episodes={len(self.episodes)})"

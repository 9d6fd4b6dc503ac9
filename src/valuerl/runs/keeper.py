"""Which checkpoint is a run's policy."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from valuerl.agents.models import Model
from valuerl.evaluation.verdict import is_clearly_worse
from valuerl.networks.pytree import from_named, to_named


@dataclass
class Kept:
    policy_step: int | None = None
    policy_member: int = 0
    policy_score: float | None = None
    policy_returns: list[float] = field(default_factory=list)


class Keeper:
    def __init__(self, keep: str) -> None:
        self._keep, self.facts = keep, Kept()
        self.model: Model | None = None

    def prefers(self, returns: list[float]) -> bool:
        kept = self.facts
        if self._keep == "last" or kept.policy_score is None:
            return True
        if self._keep == "recent":
            return not is_clearly_worse(returns, kept.policy_returns)
        return float(np.mean(returns)) >= kept.policy_score

    def keep(self, model: Model, step: int, member: int, returns: list[float]) -> None:
        score = float(np.mean(returns)) if returns else None
        self.model, self.facts = model, Kept(step, member, score, returns)

    def saved(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        return to_named(self.model, "kept."), asdict(self.facts)

    def restore(self, arrays: dict[str, np.ndarray], facts: dict[str, Any], like: Model) -> None:
        self.facts = Kept(**{x.name: facts[x.name] for x in fields(Kept) if x.name in facts})
        if self.facts.policy_score is not None:
            self.model = from_named(like.members()[0], arrays, "kept.")

"""A table's own names for observations and actions, kept by a policy that knows no environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np
from jaxtyping import Int

from valuerl.spaces.numbers import Misfit

Choice = int | float | str


def folded(name: object) -> str:
    """The same for any letter case, spacing and way to encode an accent."""
    return " ".join(normalize("NFKC", str(name)).split()).casefold()


@dataclass(frozen=True)
class Terms:
    columns: tuple[str, ...]  # Of the observation.
    # What the indices stand for, in each part whose choices don't just count. A lone part is "".
    choices: tuple[tuple[str, tuple[Choice, ...]], ...] = ()

    def row(self, observation: Any) -> Any:
        """A row or a batch of them in the columns' order, from one that may go by their names."""
        if not hasattr(observation, "keys"):
            return observation
        keys = {folded(key): key for key in observation.keys() if isinstance(key, str)}  # noqa: SIM118
        if not keys:
            return observation
        for name in self.columns:
            if folded(name) not in keys:
                raise Misfit(f"observation lacks {name!r}. It needs {', '.join(self.columns)}")
        return np.array([observation[keys[folded(name)]] for name in self.columns]).T

    def answer(self, action: Any, part: str = "") -> Any:
        """An action or a batch of them, as the table would hold it."""
        if isinstance(action, dict):
            return {name: self.answer(x, name) for name, x in action.items()}
        action = self._values[part][action] if part in self._values else np.asarray(action)
        return action if action.ndim else action.item()

    def action(self, answer: Any, part: str = "") -> Any:
        """The reverse of `answer`."""
        if isinstance(answer, Mapping):
            return {name: self.action(x, name) for name, x in answer.items()}
        if part not in self._values:
            return answer
        if ((places := self.places(part, answer)) < 0).any():
            raise Misfit(f"action {answer!r} is not one that the log has")
        return places

    def places(self, part: str, values: Any) -> Int[np.ndarray, "..."]:
        """Of these values among the part's choices, or −1."""
        known = {_key(x): place for place, x in enumerate(self._values[part].tolist())}
        places = [known.get(_key(x), -1) for x in np.ravel(values).tolist()]
        return np.reshape(places, np.shape(values))

    @cached_property
    def _values(self) -> dict[str, np.ndarray]:
        return {part: np.array(values) for part, values in self.choices}


def _key(choice: Choice) -> Choice:
    return folded(choice) if isinstance(choice, str) else choice

"""The errors that reach users as one message."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """Something the user gave can't be used. The command exits with 2."""


class IgnoredSetting(UsageError):
    """A setting that this run has no use for, though another might."""

    name: str

    def naming(self, name: str) -> "IgnoredSetting":
        self.name = name
        return self


class RunError(RuntimeError):
    """A run can't go on, and keeps its last good checkpoint. The command exits with 1."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that doesn't exist, with the nearest one that does."""
    by_lowercase = {candidate.lower(): candidate for candidate in valid}
    nearest = _meant(str(name).lower()[:100], list(by_lowercase))
    message = f"Unknown {kind} {name!r}."
    if nearest:
        message += f" Did you mean {by_lowercase[nearest[0]]!r}?"
    if 0 < len(by_lowercase) <= 12:
        message += f" The choices are {', '.join(by_lowercase.values())}."
    return UsageError(message)


def _meant(name: str, candidates: list[str]) -> list[str]:
    """Slips of the pen, or else the one name with words more or fewer. Mere likeness misleads."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[^\W_]+", text))

    slips = get_close_matches(name, candidates, n=1, cutoff=0.8)
    swaps = [other for other in candidates if sorted(other) == sorted(name)]
    kin = [x for x in candidates if words(x) <= words(name) or words(name) <= words(x)]
    return slips or swaps or (kin if len(kin) == 1 else [])

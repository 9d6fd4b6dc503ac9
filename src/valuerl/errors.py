"""The errors that reach users as one message."""

import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class UsageError(ValueError):
    """Something the user gave can't be used. The command exits with 2."""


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


@contextmanager
def blaming(failure: str) -> Iterator[None]:
    """Turn an error in a user's code into one message, with the line of hers that led to it."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        ours = str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib"))
        frames = traceback.extract_tb(error.__traceback__)
        hers = [x for x in frames if not x.filename.startswith(("<frozen", *ours))]
        place = f", at {Path(hers[-1].filename).name}, line {hers[-1].lineno}" if hers else ""
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"{failure}{place}: {type(error).__name__}: {reason}") from error

"""What each column of a table stands for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from valuerl.errors import UsageError, unknown
from valuerl.spaces.described import MASK_KEY
from valuerl.spaces.terms import folded

SINGLE = ("action", "reward", "episode", "terminated", "truncated")
ENDS = ("done", "dones", "terminal", "terminals")  # Other libraries' words for either ending.


class Roles(NamedTuple):
    """The table's own names."""

    actions: dict[str, str]  # By the name of the part, which is "" for a lone action.
    reward: str
    episode: str | None
    terminated: str | None
    truncated: str | None
    mask: list[str]
    observation: list[str]


def roles_of(
    table: str, names: Sequence[str], columns: Mapping[str, str], ignore: Sequence[str]
) -> Roles:
    by_folded = {folded(name): name for name in names}

    def own(name: str, setting: str) -> str:
        if folded(name) not in by_folded:
            raise UsageError(
                f"{table} lacks what {setting} names. {unknown('column', name, names)}"
            )
        return by_folded[folded(name)]

    for role in columns:
        if folded(role) not in SINGLE and not _part(role, "action"):
            raise unknown("key in columns:", role, (*SINGLE, "action.NAME"))
    mapped = {role: own(name, "columns") for role, name in columns.items()}
    if len({*mapped.values()}) < len(mapped):
        raise UsageError("columns gives one column two meanings.")
    taken = {*mapped.values(), *(own(name, "ignore") for name in ignore)}
    left = [name for name in names if name not in taken]
    # A column called `action` is an observation once another one is the action.
    claimed = {folded(role).partition(".")[0] for role in mapped}
    usual = {name: name for name in left if folded(name).partition(".")[0] not in claimed}
    single = {folded(role): name for role, name in (usual | mapped).items()}
    actions = {x: name for role, name in (usual | mapped).items() if (x := _part(role, "action"))}
    if "action" in single:
        if actions:
            raise UsageError(f"{table} has both an action and parts of one. Set ignore for either.")
        actions = {"": single["action"]}
    for role, found in (("action", actions), ("reward", "reward" in single)):
        if not found:
            raise UsageError(
                f"{table} has no column {role!r} in its first row, only {', '.join(names[:12])}. "
                f"Name yours by the setting columns: --columns {role}=NAME"
            )
    if "terminated" not in single and (ending := next(filter(None, map(single.get, ENDS)), None)):
        raise UsageError(
            f"{table}'s column {ending!r} would be an observation. If it marks real endings, set "
            f"--columns terminated={ending}. If it marks time limits, set truncated in that way. "
            "If it is known before the action, rename it."
        )
    mask = [name for name in left if _part(name, MASK_KEY)]
    used = {*actions.values(), *mask, *map(single.get, SINGLE)}
    if not (observation := [name for name in left if name not in used]):
        raise UsageError(f"{table} has no column left for the observation.")
    episode, terminated, truncated = map(single.get, ("episode", "terminated", "truncated"))
    return Roles(actions, single["reward"], episode, terminated, truncated, mask, observation)


def _part(name: str, whole: str) -> str:
    first, _, rest = name.partition(".")
    return rest if folded(first) == whole else ""

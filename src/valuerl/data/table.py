"""From a table with a row for each decision to a log."""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pandas as pd
from jaxtyping import Int

from valuerl.data import flat
from valuerl.data.cells import Cells, Rows
from valuerl.data.flat import Column
from valuerl.data.inference import Distinct, inferred_spaces
from valuerl.data.log import Log
from valuerl.data.roles import Roles, roles_of
from valuerl.errors import UsageError
from valuerl.settings.schema import Settings
from valuerl.spaces.described import MASK_KEY, Spaces, Step
from valuerl.spaces.terms import folded

EMPTY = "the cell is empty. Fill it in, or end the episode before it."
LARGEST = float(np.finfo(np.float32).max)


def table_log(cells: Cells, s: Settings, spaces: Spaces | None) -> Log:
    """In these spaces, or else in those that the table implies."""
    roles = roles_of(cells.name, list(cells.frame.columns), s.columns or {}, s.ignore or ())
    cells, last = _by_episode(cells, roles.episode)
    terminated, truncated = (_flags(cells, name) for name in (roles.terminated, roles.truncated))
    last = last | terminated | truncated
    acts = terminated | ~last  # The last row of an episode that was cut is only a successor.
    if not acts.any():
        raise UsageError(
            f"No row of {cells.name} has a next one in its episode. If each decision stands "
            "alone, add a column terminated that is 1 in every row."
        )
    numbers = _numbers(cells, roles, acts)
    observation = {name: numbers[name] for name in roles.observation}
    taken = {part: _taken(cells, name, numbers, acts) for part, name in roles.actions.items()}
    if spaces is None:
        distinct = {part: values for part, (_, values) in taken.items()}
        spaces = inferred_spaces(observation, distinct, s.action_kind, len(roles.mask))
    decided = _actions(cells, roles, taken, acts, spaces)

    # A row of the log holds an observation and what led to it. A termination gets one of its own.
    rows = np.repeat(np.arange(len(last)), 1 + terminated)
    is_ending = np.diff(rows, prepend=-1) == 0
    first = np.append(True, last[:-1])[rows] & ~is_ending
    action, reward = spaces.blank_action(len(rows)), np.zeros(len(rows), np.float32)
    action[~first], reward[~first] = decided, numbers[roles.reward][acts]
    seen = tuple(x[rows] for x in _leaves(cells, observation, spaces))
    mask = _mask(cells, roles, numbers, spaces, seen, rows)
    steps = Step(seen, mask, reward, is_ending, np.zeros_like(first), first)
    if mask is not None:
        steps = steps._replace(mask=spaces.final_mask(mask, is_ending, ~acts[rows]))
        if (is_stuck := ~spaces.choices.allows_any(steps.mask)[~is_ending]).any():
            stuck = "the mask leaves no legal action. It has 1 for each choice that was legal."
            raise cells.fault(next(iter(roles.actions.values())), is_stuck, stuck)
    log = Log(spaces, action, steps)
    return log if log.lengths.all() else log.spans(*log.pieces(len(log)))


def _by_episode(cells: Cells, column: str | None) -> tuple[Cells, Rows]:
    """Each episode's rows together, and which rows are the last of theirs."""
    episodes = np.zeros(len(cells.frame), np.int8)
    if column:
        episodes, names = cells.words(column)
        if (episodes < 0).any():
            raise cells.fault(column, episodes < 0, "the cell is empty. Name the row's episode.")
        episodes = pd.factorize(names.map(folded))[0][episodes]
        if (np.diff(episodes) < 0).any():  # As in a log of several shops, sorted by date.
            order = np.argsort(episodes, kind="stable")
            cells, episodes = cells.where(order), episodes[order]
    return cells, np.diff(episodes, append=-1) != 0


def _flags(cells: Cells, column: str | None) -> Rows:
    if column is None:
        return np.zeros(len(cells.frame), bool)
    advice = "Write 1 or true where the episode ends, and else 0, false or nothing."
    (values,) = map(np.nan_to_num, cells.numbers([column], {column: advice}))
    if (is_odd := (values != 0) & (values != 1)).any():
        raise cells.fault(column, is_odd, f"{{}} is neither true nor false. {advice}")
    return values == 1


def _numbers(cells: Cells, roles: Roles, acts: Rows) -> dict[str, Column]:
    states = [*roles.observation, *roles.mask]
    names = [*states, roles.reward, *filter(cells.is_numeric, roles.actions.values())]
    advice = {
        name: f"Write the column in numbers, or leave it out by the setting ignore = [{name!r}]."
        for name in roles.observation
    }
    numbers = dict(zip(names, cells.numbers(names, advice), strict=True))
    for name, values in numbers.items():
        matters = True if name in states else acts
        if (gaps := np.isnan(values) & matters).any():
            dropping = f" Or leave the column out: ignore = [{name!r}]." if name in advice else ""
            raise cells.fault(name, gaps, EMPTY + dropping)
        if (is_huge := (abs(values) > LARGEST) & matters).any():
            raise cells.fault(name, is_huge, "{} is too large. Correct it.")
    unnamed = {f"column {i + 1}" for i in range(len(cells.frame.columns))}
    if name := next((x for x in roles.observation if x in unnamed), ""):
        raise UsageError(
            f"In {cells.name}, {name} has no name, and may only count the rows. Name it, or "
            f"leave it out by the setting ignore = [{name!r}]."
        )
    return numbers


def _taken(
    cells: Cells, column: str, numbers: dict[str, Column], acts: Rows
) -> tuple[Int[np.ndarray, " decisions"], Distinct]:
    """Each decision's place among the column's distinct values, and those in order."""
    if column in numbers:
        places, values = pd.factorize(numbers[column][acts], sort=True)
        is_whole = (values % 1 == 0).all() and abs(values).max() < 2**53
        return places, values.astype(int if is_whole else float).tolist()
    codes, texts = cells.words(column)
    if (gaps := (codes < 0) & acts).any():
        raise cells.fault(column, gaps, EMPTY)
    counts = np.bincount(codes[acts], minlength=len(texts))
    # Of the ways in which a word is written, the commonest comes last, and stays.
    spellings = {folded(texts[i]): texts[i] for i in np.argsort(counts) if counts[i]}
    words = sorted(spellings)
    places = pd.Index(words).get_indexer(texts.map(folded))[codes[acts]]
    return places, [spellings[word] for word in words]


def _actions(
    cells: Cells,
    roles: Roles,
    taken: dict[str, tuple[Int[np.ndarray, " decisions"], Distinct]],
    acts: Rows,
    spaces: Spaces,
) -> np.ndarray:
    wanted = flat.action_names(spaces.actions)
    parts = flat.in_order(cells.name, list(taken), wanted, "action")

    def refuse(part: str, among_distinct: np.ndarray, text: str) -> None:
        if among_distinct.any():
            rows = np.zeros(len(acts), bool)
            rows[acts] = among_distinct[taken[part][0]]
            raise cells.fault(roles.actions[part], rows, f"the action {{}} is not {text}.")

    distinct = [np.array(taken[part][1]) for part in parts]
    for i, part in enumerate(parts):
        if spaces.terms and (own := wanted[i].partition(".")[2]) in dict(spaces.terms.choices):
            distinct[i] = spaces.terms.places(own, distinct[i])
            refuse(part, distinct[i] < 0, "one that the policy knows")
        refuse(part, np.full(len(distinct[i]), distinct[i].dtype.kind == "U"), "a number")
    for part, (among, text) in zip(parts, flat.outside(spaces.actions, distinct), strict=True):
        refuse(part, among, f"{text}, as the action space asks")
    columns = [x[taken[part][0]] for part, x in zip(parts, distinct, strict=True)]
    return flat.as_agents_act(spaces.actions, columns)


def _leaves(cells: Cells, observation: dict[str, Column], spaces: Spaces) -> Iterator[np.ndarray]:
    wanted = spaces.terms.columns if spaces.terms else flat.observation_names(spaces.leaves)
    names = iter(flat.in_order(cells.name, list(observation), wanted, "observation"))
    for leaf in spaces.leaves:
        own = list(islice(names, math.prod(leaf.shape)))
        if leaf.stored_dtype.kind != "f":
            for i, name in enumerate(own):
                x, kind = observation[name], leaf.stored_dtype
                misfits = x.astype(kind) != x
                if leaf.kind == "category":
                    misfits |= (x < leaf.starts[i]) | (x >= leaf.starts[i] + leaf.sizes[i])
                if misfits.any():
                    raise cells.fault(name, misfits, "{} lies outside the observation space.")
        kind = np.dtype(leaf.dtype) if leaf.origin else leaf.stored_dtype
        given = np.stack([observation[name] for name in own], -1, dtype=kind, casting="unsafe")
        yield leaf.stored(given.reshape(-1, *leaf.shape))


def _mask(
    cells: Cells,
    roles: Roles,
    numbers: dict[str, Column],
    spaces: Spaces,
    seen: tuple[np.ndarray, ...],
    rows: Int[np.ndarray, " n"],
) -> np.ndarray | None:
    blank = spaces.blank_step().mask
    if blank is None or spaces.mask_in_observation:
        return spaces.observed_mask(seen)
    if len(roles.mask) != len(blank):
        raise UsageError(
            f"These actions have masks, so {cells.name} needs a column for each choice, with 1 "
            f"where it was legal: {MASK_KEY}.0 to {MASK_KEY}.{len(blank) - 1}. It has "
            f"{len(roles.mask)}." + " Only logged actions count as choices." * bool(spaces.terms)
        )
    return np.stack([numbers[name] != 0 for name in _by_choice(roles.mask, spaces)], -1)[rows]


def _by_choice(names: list[str], spaces: Spaces) -> list[str]:
    """A mask's columns by their numbers or their words, and else as they stand in the table."""
    ends = {folded(name).partition(".")[2]: name for name in names}
    if all(map(str.isdecimal, ends)):
        return [ends[end] for end in sorted(ends, key=int)]
    words = [folded(x) for own in flat.choices_by_column(spaces).values() for x in own]
    return [ends[word] for word in words] if sorted(words) == sorted(ends) else names

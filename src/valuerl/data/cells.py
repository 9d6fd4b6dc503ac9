"""A table's cells, from a file or a DataFrame, and the numbers, flags and words that they hold."""

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Shaped

from valuerl.data.log import MOST_ROWS, check_size
from valuerl.errors import UsageError
from valuerl.imports import import_extra
from valuerl.spaces.terms import folded

MOST_BYTES = 4 * 10**9
SEPARATORS = ",;\t|"
FLAGS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}.*|\d{1,2}:\d\d.*"
SPACED = r"(?<=\d)[\s'](?=\d{3}\b)"  # Between thousands.
Rows = Bool[np.ndarray, " rows"]


@dataclass(frozen=True)
class Cells:
    name: str
    frame: pd.DataFrame  # Its index is the number by which the user finds a row.
    decimal: str = "."  # The mark with which the frame's numbers were parsed.
    is_told: bool = False  # Whether the user has set that.

    def where(self, kept: Rows | Int[np.ndarray, " n"]) -> "Cells":
        return replace(self, frame=self.frame.iloc[kept])

    def fault(self, column: str, rows: Any, text: str) -> UsageError:
        """About the first of these rows in the file. `{}` stands for its cell."""
        cell = self.frame[column][np.asarray(rows)].sort_index().head(1)
        place = f"In {self.name}, row {cell.index[0]:,}, column {column!r}"
        return UsageError(f"{place}: {text.replace('{}', repr(str(cell.iloc[0])[:40]), 1)}")

    def words(self, column: str) -> tuple[Int[np.ndarray, " rows"], pd.Series]:
        """The distinct texts, and each cell's place among them, which is −1 if it is empty."""
        try:
            codes, distinct = pd.factorize(self.frame[column])
        except TypeError:
            is_many = ~self.frame[column].map(pd.api.types.is_hashable)
            raise self.fault(column, is_many, "{} is several values. Give each a column.") from None
        texts = pd.Series(np.asarray(distinct, object)).map(self._text).astype(object).str.strip()
        return np.where(np.append(texts == "", True)[codes], -1, codes), texts

    def _text(self, cell: Any) -> str:
        """A long file is parsed in chunks, so one column may hold both numbers and texts."""
        is_parsed = isinstance(cell, float)
        return str(cell).removesuffix(".0").replace(".", self.decimal) if is_parsed else str(cell)

    def is_numeric(self, column: str) -> bool:
        """Whether most of its distinct cells are. The others are then slips, and not words."""
        if self.frame[column].dtype.kind in "iuf":
            return True
        return bool(self.words(column)[1].str.fullmatch(r"[-−+]?[\d.,]+").mean() > 0.5)

    def numbers(
        self, columns: Sequence[str], advice: dict[str, str]
    ) -> Iterator[Shaped[np.ndarray, " rows"]]:
        """Of each column, with NaN where it is empty. `advice` is for one that holds text."""
        parsed = [self.frame[name] for name in columns if self.frame[name].dtype.kind == "f"]
        for column in columns:
            cells = self.frame[column]
            if cells.dtype.kind in "biuf":
                yield cells.to_numpy(float, na_value=np.nan) if cells.hasnans else cells.to_numpy()
            else:
                is_sure = self.is_told or any((x % 1 > 0).any() for x in parsed)
                yield self._from_text(column, is_sure, advice.get(column, "Correct it."))

    def _from_text(self, column: str, is_sure: bool, advice: str) -> np.ndarray:
        """The other mark groups thousands if ours is sure, and else it may be the decimal one."""
        codes, given = self.words(column)
        ours, other = self.decimal, ",.".replace(self.decimal, "")
        texts = given.str.replace("−", "-").str.replace(SPACED, "", regex=True)
        has_other = texts.str.contains(rf"^[-+]?[\d.,]*[{other}]\d", regex=True)
        is_grouped = texts.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{other}]\d{{3}})+([{ours}]\d*)?")

        def refuse(among: pd.Series, text: str) -> None:
            if among.any():
                raise self.fault(column, np.append(among, False)[codes], text)

        refuse(texts.str.fullmatch(DATE) & ~is_grouped, f"{{}} is a date or a time. {advice}")
        if is_sure or texts.str.contains(rf"\d[{ours}]\d").any():
            mixed = f"{{}} has a {other!r}, though the decimal mark is {ours!r}. Use only one."
            refuse(has_other & ~is_grouped, mixed)
            texts = texts.str.replace(other, "")
        elif not (has_other & ~is_grouped).any():
            unclear = f"in {{}}, {other!r} may mark decimals or thousands. Set decimal to , or ."
            refuse(has_other, unclear)
        values = pd.to_numeric(texts.str.replace(",", "."), errors="coerce").astype(float)
        values = values.fillna(texts[values.isna()].map(folded).map(FLAGS).astype(float))
        refuse(values.isna() & (given != ""), f"{{}} is not a number. {advice}")
        return np.append(values, np.nan)[codes]


def read_cells(data: Path | pd.DataFrame, decimal: str | None, episode: str) -> Cells:
    """Without its empty rows, and without the empty columns that have no name."""
    if isinstance(data, pd.DataFrame):
        check_size(len(data), "The DataFrame")
        cells = Cells("the DataFrame", _unindexed(data, episode), decimal or ".")
    else:
        with _reading(data):
            if data.stat().st_size > MOST_BYTES:
                raise UsageError(f"{data} is larger than {MOST_BYTES / 1e9:g} GB, the limit.")
            read = _parquet if data.suffix.lower() == ".parquet" else _csv
            cells = read(data, decimal, episode)
    names = [" ".join(str(name).split()) for name in cells.frame.columns]
    frame = cells.frame.set_axis([x or f"column {i + 1}" for i, x in enumerate(names)], axis=1)
    if (repeated := frame.columns.map(folded).duplicated()).any():
        raise UsageError(f"{cells.name} has two columns {frame.columns[repeated][0]!r}.")
    filled = frame.notna()
    frame = frame.loc[:, filled.any().to_numpy() | np.array([*map(bool, names)], bool)]
    if not (has_cells := filled.any(axis=1)).all():
        frame = frame[has_cells]
    if frame.empty:
        raise UsageError(f"{cells.name} has no rows.")
    return replace(cells, frame=frame, is_told=bool(decimal))


def _unindexed(frame: pd.DataFrame, episode: str) -> pd.DataFrame:
    """Of the index only the episodes count. The rest may number the rows, and is no observation."""
    levels = [x for x in frame.index.names if x is not None and folded(x) == folded(episode)]
    if levels and folded(episode) not in map(folded, frame.columns):
        frame = frame.reset_index(levels[0])
    return frame.reset_index(drop=True)


def _parquet(path: Path, decimal: str | None, episode: str) -> Cells:
    check_size(import_extra("pyarrow.parquet", "parquet").read_metadata(path).num_rows, str(path))
    frame = _unindexed(pd.read_parquet(path), episode)
    return Cells(str(path), frame.set_axis(pd.RangeIndex(1, len(frame) + 1)), decimal or ".")


def _csv(path: Path, decimal: str | None, episode: str) -> Cells:
    if path.stat().st_size > MOST_ROWS:
        with path.open("rb") as raw:
            blocks = iter(partial(raw.read, 2**24), b"")
            check_size(sum(block.count(b"\n") for block in blocks) - 1, str(path))
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, 100))
    sample = list(dropwhile(lambda line: not line.strip(SEPARATORS + " \n"), lines))
    if not sample:
        raise UsageError(f"{path} has no rows.")
    above = len(lines) - len(sample)
    unquoted_header = re.sub(r'"[^"]*"', "", "".join(sample)).partition("\n")[0]
    separator = max(SEPARATORS, key=unquoted_header.count)
    # As they are written: pandas renames the repeated and the empty ones.
    names = next(csv.reader(sample, delimiter=separator, skipinitialspace=True))
    decimal = decimal or ("," if separator == ";" else ".")
    frame = pd.read_csv(
        path,
        sep=separator,
        decimal=decimal,
        encoding="utf-8-sig",
        skiprows=above,
        skip_blank_lines=False,  # So that rows keep their numbers.
        skipinitialspace=True,
        index_col=False,
        keep_default_na=False,  # "None" may be an action.
        na_values=[""],
        # As numbers, 1.1 and 1.10 would be one episode, and so would long ids that round alike.
        dtype={name: object for name in names if folded(name) == folded(episode)},
    )
    frame = frame.set_axis(names, axis=1).set_axis(pd.RangeIndex(len(frame)) + above + 2)
    return Cells(str(path), frame, decimal)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            warnings.simplefilter("error", pd.errors.ParserWarning)
            yield
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror or error}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None
    except (csv.Error, pd.errors.ParserWarning, pd.errors.ParserError) as error:
        place = "".join(re.findall(r" Expected \d+ fields in line \d+, saw \d+", str(error)))
        raise UsageError(
            f"{path} is no table: it needs one row of names, and then as many cells in each row, "
            f"parted by commas, semicolons or tabs.{place}"
        ) from None
    except ValueError as error:
        raise UsageError(f"Can't read {path}: {str(error).strip().rstrip('.')}.") from None

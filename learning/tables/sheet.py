"""A table as text, with the row numbers that its user sees."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute

from ...common.errors import BadInput
from ...plan.section import show, suggest
from .spelling import name_key, value_key

pc: Any = pyarrow.compute  # Its functions are made at import, so no type checker knows them.

MAX_COLUMNS = 2000
MAX_CELLS = 100_000_000
_CHUNK_CELLS = 50_000


class Values(NamedTuple):
    """A column's distinct values, whatever their spelling, in the order of their first rows."""

    keys: list[str]
    spellings: list[str]
    codes: np.ndarray
    """The place of each row's value among them."""


@dataclass(frozen=True)
class Sheet:
    path: Path
    names: list[str]
    columns: list[pa.ChunkedArray | pa.Array]
    """Each is trimmed and made one array when it is first asked for."""
    rows: np.ndarray
    decimal: str = "."
    """The decimal mark that is usual in a file of this kind."""
    title: int = 0
    """How many rows of text stand above the header."""

    def __len__(self) -> int:
        return len(self.rows)

    def __post_init__(self) -> None:
        if not len(self):
            raise BadInput(f"{self.path} has no rows below its header.")

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            places.setdefault(name_key(name), []).append(place)
        return places

    def find(self, names: Iterable[str]) -> list[int]:
        """The place of each of these columns."""
        found, problems = [], []
        for name in names:
            found += (same := self._places.get(name_key(name), []))
            if not same:
                problems.append(f"there is no column {show(name)}. {suggest(name, self.names[:100])}")
            elif len(same) > 1:
                problems.append(f"columns {same[0] + 1} and {same[1] + 1} are both named {show(name)}. Rename one.")
            if len(problems) == 10:
                break
        if problems:
            raise BadInput("\n".join(f"{self.path}: {problem}" for problem in problems))
        return found

    def cells(self, name: str) -> pa.Array:
        if isinstance(cells := self.columns[place := self.find([name])[0]], pa.ChunkedArray):
            cells = self.columns[place] = pc.utf8_trim(cells, " \t\r\n\xa0\u202f\u200b\ufeff").combine_chunks()
        return cells

    def values(self, name: str) -> Values:
        encoded = self.cells(name).dictionary_encode()
        places: dict[str, int] = {}
        texts = encoded.dictionary.to_pylist()
        codes = np.array([places.setdefault(value_key(text), len(places)) for text in texts])
        firsts = np.unique(codes, return_index=True)[1]
        return Values(list(places), [texts[first] for first in firsts], codes[encoded.indices.to_numpy()])

    def refuse(self, name: str, wrong: np.ndarray, cause: str) -> None:
        """Raise if any of a column's cells is wrong. `cause` follows the first one's text."""
        if count := int(wrong.sum()):
            first = int(wrong.argmax())
            text = self.cells(name)[first].as_py()
            more = f" ({count:,} rows in all)" * (count > 1)
            where = f"{self.path}, row {self.rows[first]}, column {show(name)}{more}"
            raise BadInput(f"{where}: {show(text) if text else 'an empty cell'} {cause}")


def check_size(path: Path, rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise BadInput(f"{path} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Remove some.")
    if rows * columns > MAX_CELLS:
        raise BadInput(f"{path} has more than {MAX_CELLS:,} cells, which is the limit. Remove rows or columns.")


def from_rows(path: Path, rows: Iterable[Sequence[str]], above: int, decimal: str = ".") -> Sheet:
    """The table whose header has `above` rows before it. Only rows without any text are skipped."""
    rows = iter(rows)
    title = sum(any(row) for row in islice(rows, above))
    names = [name.strip() for name in next(rows)]
    widths = {len(names)}
    while names and not names[-1]:
        names.pop()
    check_size(path, 0, width := len(names))
    columns: list[list[pa.Array]] = [[] for _ in names]
    numbers: list[np.ndarray] = [np.empty(0, int)]
    last, count = above + 1, 0
    while chunk := list(islice(rows, _CHUNK_CELLS // width + 100)):
        kept, cells = [], []
        for number, row in enumerate(chunk, last + 1):
            if not any(map(str.strip, row)):
                continue
            if len(row) != width or width not in widths:
                if not (count or kept):
                    widths.add(len(row))  # Every row may end in a delimiter that the header lacks.
                if len(row) < width or len(row) not in widths or any(map(str.strip, row[width:])):
                    fix = "Give each column a name and a cell, and quote text that holds the delimiter."
                    raise BadInput(f"{path}, row {number}: it has {len(row)} cells for {width} named columns. {fix}")
            kept.append(number)
            cells += row[:width]
        last, count = last + len(chunk), count + len(kept)
        check_size(path, count, width)
        numbers.append(np.array(kept, int))
        for place, column in enumerate(columns):
            column.append(pa.array(cells[place::width], pa.large_string()))
    joined = [pa.chunked_array(column, pa.large_string()) for column in columns]
    return Sheet(path, names, joined, np.concatenate(numbers), decimal, title)

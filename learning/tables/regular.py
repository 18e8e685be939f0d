"""A CSV file in which nothing needs a second look, read by Arrow at several times the speed of Python's reader."""

import codecs
import csv
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from .sheet import Sheet, check_size, pc

_QUOTE = ord('"')
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))


def regular_sheet(path: Path, data: bytes, delimiter: str, header: list[str], decimal: str) -> Sheet | None:
    """For a file that starts with its header. None unless the sheet is sure to be the one that `from_rows` gives."""
    data, names = data.removeprefix(codecs.BOM_UTF8), [name.strip() for name in header]
    if len(names) < 2 or not names[-1] or not _quotes_are_plain(data, delimiter):
        return None
    check_size(path, 0, len(names))
    keys, batches, numbers, last, count = [str(place) for place in range(len(names))], [], [], 0, -1
    try:
        for batch in pyarrow.csv.open_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string())),
        ):
            if any(pc.max(pc.binary_length(cells)).as_py() > csv.field_size_limit() for cells in batch.columns):
                return None  # A stray pair of quotes may have swallowed rows.
            kept = _filled(batch)
            batches.append(batch if kept.all() else batch.filter(pa.array(kept)))
            numbers.append(np.flatnonzero(kept) + last + 1)
            last, count = last + len(batch), count + len(batches[-1])
            check_size(path, count, len(names))
    except pa.ArrowInvalid:  # A row has more or fewer cells.
        return None
    return Sheet(path, names, pa.Table.from_batches(batches).slice(1).columns, np.concatenate(numbers)[1:], decimal)


def _filled(batch: pa.RecordBatch) -> np.ndarray:
    """Which rows have any text."""
    filled = np.zeros(len(batch), bool)
    for column in batch.columns:
        filled |= pc.not_equal(pc.utf8_trim(column, _SPACES), "").to_numpy(zero_copy_only=False)
        if filled.all():
            break
    return filled


def _quotes_are_plain(data: bytes, delimiter: str) -> bool:
    """Whether each quote opens a cell, closes one, or is one of a pair within one. Readers differ on any other."""
    text = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(text == _QUOTE)
    before, after = quotes[0::2] - 1, quotes[1::2] + 1
    beside = text[np.concatenate([before[before >= 0], after[after < len(text)]])]
    return len(quotes) % 2 == 0 and bool(np.isin(beside, list(f'{delimiter}"\r\n'.encode())).all())

"""Reads CSV, xlsx and Parquet as people save them."""

import codecs
import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from ...common.errors import BadInput
from ...plan.section import show
from .regular import regular_sheet
from .sheet import Sheet, check_size, from_rows, pc
from .spelling import name_key

MAX_BYTES = 2**30  # Of a file, and of what it unpacks to.
TOP = 50  # The header is among this many rows.

_CELL = re.compile(rb""" r=["']([A-Z]{1,3})(\d{1,9})["'][^<>/]*>""")


def read_sheet(path: Path, wanted: Sequence[str]) -> Sheet:
    """The table in a file, which has the `wanted` columns. Its header is the row that names most of them."""
    keys = set(map(name_key, wanted))
    try:
        _check_bytes(path, path.stat().st_size)
        with path.open("rb") as file:
            read = {b"PAR1": _parquet, b"PK\3\4": _xlsx}.get(file.read(4), _csv)
        sheet = read(path, keys)
    except (OSError, ValueError, CalamineError, pa.ArrowException, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"{path} cannot be read as CSV, xlsx or Parquet: {cause}.") from None
    sheet.find(wanted)
    return sheet


def _check_bytes(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(f"{path} holds more than {MAX_BYTES // 2**30} GiB, which is the limit. Remove rows or columns.")


def _header(rows: Iterable[Sequence[str]], keys: set[str]) -> tuple[int, int, int]:
    """The best row's rank: how many of the names it has, its width, and minus its place."""
    ranks = [(0, 0, 0)]
    with suppress(csv.Error):
        for place, row in enumerate(islice(rows, TOP)):
            known = len(keys & set(map(name_key, row[:5000])))
            ranks.append((known, max((end for end, cell in enumerate(row, 1) if cell.strip()), default=0), -place))
    return max(ranks)


def _csv(path: Path, keys: set[str]) -> Sheet:
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16").encode()
    if b"\0" in data:
        raise ValueError("it is not text. Save it as CSV UTF-8 or as xlsx")
    try:
        data.decode()
    except UnicodeDecodeError:
        data = data.decode("cp1252").encode()  # Excel's plain "CSV".
    data = data.removesuffix(b"\x1a").replace(b"\r\r\n", b"\n")

    def rows(delimiter: str, strict: bool = False) -> Iterator[list[str]]:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="")
        return csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=strict)

    def checked(delimiter: str) -> Iterator[list[str]]:
        number = 0
        try:
            for row in rows(delimiter, strict=True):
                number += 1
                yield row
        except csv.Error as error:
            fix = 'A cell that starts with " must end with one, and any within it is written twice.'
            raise BadInput(
                f"{path}, row {number + 1}: a quote is not closed where it should be ({error}). {fix}"
            ) from None

    ranks = {delimiter: _header(rows(delimiter), keys) for delimiter in ",;\t|"}
    delimiter = max(ranks, key=ranks.__getitem__)
    if not ranks[delimiter][1]:
        next(checked(delimiter), None)
        raise BadInput(f"{path} has no header in its first {TOP} rows.")
    above, decimal = -ranks[delimiter][2], "," if delimiter == ";" else "."
    regular = None if above else regular_sheet(path, data, delimiter, next(checked(delimiter)), decimal)
    return regular or from_rows(path, checked(delimiter), above, decimal)


def _xlsx(path: Path, keys: set[str]) -> Sheet:
    with zipfile.ZipFile(path) as archive:
        _check_bytes(path, sum(entry.file_size for entry in archive.infolist()))
        for entry in archive.infolist():
            if "worksheets/" in entry.filename:
                _check_extent(path, archive, entry)
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)

    def rows(name: str, count: int | None = None) -> Iterator[list[str]]:
        found = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False, nrows=count)
        return ([str(cell).removesuffix(".0") if type(cell) is float else str(cell) for cell in row] for row in found)

    names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    ranks = {name: _header(rows(name, TOP), keys) for name in names}
    best = max(ranks, key=ranks.__getitem__)
    if not ranks[best][1]:
        raise BadInput(f"{path} has no header in its first {TOP} rows.")
    if ranks[best][0] and len(same := [name for name in names if ranks[name][:2] == ranks[best][:2]]) > 1:
        raise BadInput(f"{path}: the sheets {show(same[0])} and {show(same[1])} both hold such a table. Keep one.")
    return from_rows(path, rows(best), -ranks[best][2])


def _check_extent(path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> None:
    """The reader sets memory aside for every cell up to the furthest one, however few are filled."""
    height, width, block = 0, 0, b""
    with archive.open(entry) as file:
        while more := file.read(2**20):
            block = block[-200:] + more
            if cells := _CELL.findall(block):
                letters, numbers = map(set, zip(*cells, strict=True))
                height = max(height, *map(int, numbers))
                width = max(width, *(sum(26**i * (c - 64) for i, c in enumerate(each[::-1])) for each in letters))
                check_size(path, height, width)


def _parquet(path: Path, _: set[str]) -> Sheet:
    with pyarrow.parquet.ParquetFile(path) as file:
        about, names = file.metadata, file.schema_arrow.names
        check_size(path, about.num_rows, len(names))
        _check_bytes(path, sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups)))
        columns: list[list[pa.Array]] = [[] for _ in names]
        size = 0
        for batch in file.iter_batches(8192):
            _check_bytes(path, size := size + batch.nbytes)
            for column, cells in zip(columns, batch.columns, strict=True):
                column.append(_text(cells))
    joined = [pa.chunked_array(column, pa.large_string()) for column in columns]
    filled = np.zeros(about.num_rows, bool)
    for column in joined:
        filled |= pc.not_equal(column, "").to_numpy()
    kept = joined if filled.all() else [column.filter(pa.array(filled)) for column in joined]
    return Sheet(path, [name.strip() for name in names], kept, np.flatnonzero(filled) + 1)


def _text(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.large_string()).fill_null("")
    except pa.ArrowException:  # Lists, structures and raw bytes.
        return pa.array(["" if cell is None else str(cell) for cell in cells.to_pylist()], pa.large_string())

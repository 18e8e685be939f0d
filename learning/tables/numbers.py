"""Numbers with a decimal point or comma, and with or without thousands separators.

No row changes what another means. Where a file's cells disagree, or do not say, an ambiguous one is refused.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from .sheet import Sheet, pc
from .spelling import MISSING

_FORM = r"^[+-]?(\d+{0}?\d*|{0}\d+|[1-9]\d?\d?({1}\d\d)*({1}\d\d\d)+({0}\d*)?)([eE][+-]?\d+)?$"
_FORMS = {".": _FORM.format(r"\.", ","), ",": _FORM.format(",", r"\.")}
_OTHER = {".": ",", ",": "."}
_BOUND = "^([<>]=?|[\u2264\u2265]) ?"  # As a laboratory reports a value past what it can measure.
_DRESS = [
    (_BOUND, ""),
    ("\u2212", "-"),
    (r"^([+-]?)[$€£¥][ \x{a0}]?", r"\1"),
    (r"[ \x{a0}\x{202f}]?[$€£¥%]$", ""),
    (r"^(\d.*)-$", r"-\1"),
    (r"^\([$€£¥]?(.+)\)$", r"-\1"),
    (r"[ '\x{a0}\x{202f}\x{2009}\x{2019}](\d\d\d)\b", r"\1"),
]


def read_numbers(sheet: Sheet, names: Sequence[str]) -> list[np.ndarray]:
    """These columns in float64, with NaN where a value is missing."""
    try:
        columns = [_undressed(sheet.cells(name), sheet.decimal) for name in names]
    except ValueError:
        columns = _dressed(sheet, names)
    for name, column in zip(names, columns, strict=True):
        sheet.refuse(name, np.isinf(column), "is not a finite number. Correct it, or leave the cell empty.")
    return columns


def share_of_numbers(sheet: Sheet, name: str) -> float:
    """Among the cells that are neither missing nor a bound, which may as well name a category."""
    cells = _bare(_present(sheet.cells(name)).filter(pa.array(~bounds(sheet, name))).drop_null())
    return float(_matches(cells, "|".join(_FORMS.values())).sum()) / max(1, len(cells))


def bounds(sheet: Sheet, name: str) -> np.ndarray:
    """Which cells are such as <5, which is read as 5."""
    text = bytes((cells := sheet.cells(name)).buffers()[2] or b"")
    may_have_one = any(sign.encode() in text for sign in "<>\u2264\u2265")
    return _matches(cells, _BOUND) if may_have_one else np.zeros(len(cells), bool)


def _undressed(cells: pa.Array, decimal: str) -> np.ndarray:
    try:
        return _plain(cells, decimal)
    except ValueError:  # Looking for the words that stand for a gap takes longer than reading the numbers.
        return _plain(_present(cells), decimal)


def _present(cells: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING)), None, cells)


def _bare(cells: pa.Array) -> pa.Array:
    if _matches(cells, r"[^0-9.,eE+-]|-$").any():
        for pattern, replacement in _DRESS:
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _plain(cells: pa.Array, decimal: str) -> np.ndarray:
    if decimal == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _dressed(sheet: Sheet, names: Sequence[str]) -> list[np.ndarray]:
    usual, other = sheet.decimal, _OTHER[sheet.decimal]
    bare = [_bare(_present(sheet.cells(name))) for name in names]
    fits = [{mark: _matches(cells, form) for mark, form in _FORMS.items()} for cells in bare]
    shown = {mark for mark in _FORMS for fit in fits if (fit[mark] & ~fit[_OTHER[mark]]).any()}
    columns = []
    for name, cells, fit in zip(names, bare, fits, strict=True):
        wrong = cells.is_valid().to_numpy(zero_copy_only=False) & ~fit[usual] & ~fit[other]
        fix = "Correct it or leave the cell empty. Or the plan can list the column under categories or ignore."
        sheet.refuse(name, wrong, f"is not a number. {fix}")
        both = fit[usual] & fit[other]
        # One row more must not turn the others' 1.234 into 1234, so only the mark that has no default is inferred.
        unclear = both & (
            (other in shown) & _matches(cells, f"[{usual}]") | (len(shown) != 1) & _matches(cells, f"[{other}]")
        )
        fix = "Save the file without thousands separators, and with one decimal mark throughout."
        sheet.refuse(name, unclear, f"could have a decimal mark or a thousands separator. {fix}")
        mark = other if shown == {other} else usual
        by = {each: pc.replace_substring(pc.replace_substring(cells, _OTHER[each], ""), ",", ".") for each in _FORMS}
        values = _plain(pc.if_else(pa.array(fit[mark]), by[mark], by[_OTHER[mark]]), ".")
        if (percent := _matches(sheet.cells(name), "%$")).any() and (abs(values[~percent]) > 1).any():
            fix = "Write it in every cell of the column, or in none."
            sheet.refuse(name, percent, f"has a percent sign, and other numbers above 1 have none. {fix}")
        columns.append(np.where(percent, values / 100, values))
    return columns

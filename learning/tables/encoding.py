"""A table's rows as tensors. Each row is encoded by the schema alone, without regard to the others."""

import numpy as np
import torch
from torch import Tensor

from ...common.errors import BadInput
from ...plan.section import show, suggest
from ..weights import MAX_OUTPUT
from .numbers import bounds, read_numbers
from .schema import NORM, Category, Number, Schema
from .sheet import Sheet
from .spelling import MISSING, UNKNOWN, name_key, places

FURTHEST = 5.0  # A number counts as at most this many scales from its centre.
MAX_VALUES = 2**29


def inputs(sheet: Sheet, schema: Schema) -> Tensor:
    """A missing number and an unknown category both count as the average."""
    if len(sheet) * schema.width > MAX_VALUES:
        most = MAX_VALUES // schema.width
        raise BadInput(f"{sheet.path}: with {schema.width:,} features, the limit is {most:,} rows. Remove some.")
    x, start, numbers = np.zeros((len(sheet), schema.width), np.float32), 0, _standardised(sheet, schema)
    for column in schema.columns:
        part, start = x[:, start : start + column.width], start + column.width
        if isinstance(column, Number):
            z = numbers.pop(column.name)
            part[:, 0] = np.nan_to_num(z.clip(-FURTHEST, FURTHEST))
            part[:, 1:] = np.isnan(z)[:, None]
        else:
            centred = np.eye(column.width) - list(column.shares.values())
            part[:] = np.vstack([2**0.5 * centred, np.zeros(column.width)]).astype(np.float32)[_codes(sheet, column)]
    return torch.from_numpy(x).mul_(NORM / len(schema.columns) ** 0.5)


def labels(sheet: Sheet, label: Number | Category) -> Tensor:
    if isinstance(label, Number):
        return torch.from_numpy(targets(sheet, label.name).astype(np.float32))
    codes = _codes(sheet, label)
    if (codes < 0).any():
        refuse_gaps(sheet, label.name, "label")
        hint = suggest(sheet.cells(label.name)[int(codes.argmin())].as_py(), label.shares)
        sheet.refuse(label.name, codes < 0, f"is not a class of the validation set. {hint}")
    return torch.from_numpy(codes)


def targets(sheet: Sheet, name: str) -> np.ndarray:
    (y,) = read_numbers(sheet, [name])
    sheet.refuse(name, np.isnan(y), "is no label. Fill it in, or remove the row.")
    sheet.refuse(name, bounds(sheet, name), "is only a bound, and a label must be exact. Give a number.")
    sheet.refuse(name, abs(y) >= MAX_OUTPUT, f"is too large. Use a unit in which labels stay below {MAX_OUTPUT:,.0f}.")
    return y


def people(sheet: Sheet, name: str) -> np.ndarray:
    return refuse_gaps(sheet, name, "person", MISSING)


def refuse_gaps(sheet: Sheet, name: str, what: str, words: tuple[str, ...] = UNKNOWN) -> np.ndarray:
    """The code of each row's value, in a column where none may be missing."""
    keys, _, codes = sheet.values(name)
    sheet.refuse(name, np.array([key in words for key in keys])[codes], f"is no {what}. Fill it in, or remove the row.")
    return codes


def notes(sheet: Sheet, schema: Schema) -> list[str]:
    """What the holder of a readable file should know of how it is read."""
    known = [schema.label.name, schema.person or "", *(column.name for column in schema.columns), *schema.left_out]
    keys, found = set(map(name_key, known)), []
    if sheet.title:
        found.append("The text above the header is taken for a title.")
    if extra := [show(name) for name in sheet.names if name_key(name) not in keys]:
        found.append(f"These columns are not used: {', '.join(extra)}.")

    def note(name: str, rows: np.ndarray, what: str) -> None:
        if rows.any():
            text = sheet.cells(name)[first := int(rows.argmax())].as_py()
            count = f"{rows.sum():,} of {len(sheet):,} rows"
            example = f": {show(text)}" if text else ""
            found.append(f"{show(name)}: {count} {what}. The first is row {sheet.rows[first]}{example}.")

    numbers = _standardised(sheet, schema)
    for column in schema.columns:
        if isinstance(column, Category):
            values = [show(value) for value in column.shares if value]
            listed = ", ".join(values[:5]) + ", ..." * (len(values) > 5)
            what = f"have none of the schema's values ({listed}), and count as average"
            note(column.name, _codes(sheet, column) < 0, what)
            continue
        z = numbers[column.name]
        note(column.name, np.isnan(z), "have no value, and count as average")
        note(column.name, bounds(sheet, column.name), "give a bound, and count as that number")
        what = f"lie over {FURTHEST:g} standard deviations from the mean, and count as that far"
        note(column.name, abs(z) > FURTHEST, what)
        if len(z := z[~np.isnan(z)]) and (abs(np.median(z)) > 2 or (len(z) >= 20 and 0 < z.std() < 0.05)):
            middle = column.centre + column.scale * np.median(z)
            found.append(f"{show(column.name)} is around {middle:.3g}, and the schema has {column}. Is the unit right?")
    return found


def _standardised(sheet: Sheet, schema: Schema) -> dict[str, np.ndarray]:
    columns = [column for column in schema.columns if isinstance(column, Number)]
    found = read_numbers(sheet, [column.name for column in columns])
    with np.errstate(over="ignore"):
        return {column.name: (found.pop(0) - column.centre) / column.scale for column in columns}


def _codes(sheet: Sheet, column: Category) -> np.ndarray:
    """The place of each row's value in the schema, or -1."""
    (keys, _, codes), known = sheet.values(column.name), places(column.shares)
    return np.array([known.get(key, -1) for key in keys], np.int64)[codes]

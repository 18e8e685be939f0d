"""Results on stdout as a table, JSON or CSV, and progress on stderr. Text from the chain stays text in all of them."""

import csv
import json
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import fields
from itertools import zip_longest
from typing import Any

from typer import secho

from ..common.text import inert, printable

_FORMATS = {
    "accuracy": "{:.1%}",
    "amount": "{:.6f}",
    "earned": "{:.4f}",
    "epsilon": "{:.2f}",
    "evidence": "{:.1f}",
    "gas": "{:,}",
    "loss": "{:.4f}",
    "paid": "{:.4f}",
    "progress": "{:.4f}",
    "records": "{:,}",
    "score": "{:.4f}",
    "slashed": "{:g}",
    "weight": "{:.1%}",
}


_WIDTHS = {"reason": 60}


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_json(result: Any) -> None:
    print(
        json.dumps(result, default=lambda record: {field.name: getattr(record, field.name) for field in fields(record)})
    )


def print_csv(kind: type, rows: Sequence[Any]) -> None:
    """Every field of a dataclass."""
    columns = [field.name for field in fields(kind)]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([inert(getattr(row, column)) for column in columns] for row in rows)


def print_table(rows: Sequence[Any], columns: Sequence[str]) -> None:
    """The named fields, without those that are unknown in every row. No value is cut, and a reason wraps."""
    from rich.cells import cell_len

    shown = [column for column in columns if not rows or any(getattr(row, column) is not None for row in rows)]
    lines = [shown]
    for row in rows:  # By hand, since rich's tables take a millisecond a row.
        cells = (_wrapped(column, cell(column, getattr(row, column))) for column in shown)
        lines += map(list, zip_longest(*cells, fillvalue=""))
    widths = [max(map(cell_len, texts)) for texts in zip(*lines, strict=True)]

    def padded(column: str, text: str, width: int) -> str:
        return (text.rjust if column in _FORMATS else text.ljust)(width + len(text) - cell_len(text))

    heading, *body = ("  ".join(map(padded, shown, line, widths)).rstrip() for line in lines)
    secho(heading, bold=True)
    sys.stdout.writelines(f"{line}\n" for line in body)


def _wrapped(column: str, text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTHS[column], break_on_hyphens=False) if column in _WIDTHS else [text]


def cell(column: str, value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else printable(_FORMATS.get(column, "{}").format(value))


def print_fields(record: Any, names: Sequence[str]) -> None:
    width = max(map(len, names), default=0) + 2
    for name in names:
        if (value := getattr(record, name)) is not None:
            print(f"{name + ':':<{width}}{cell(name, ', '.join(value) if isinstance(value, list) else value)}")
    print()

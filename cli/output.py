"""Results on stdout as a table, JSON or CSV, and progress on stderr. Text from the chain stays text in all of them."""

import csv
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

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
    print(json.dumps(result, default=asdict))


def print_csv(kind: type, rows: Sequence[Any]) -> None:
    """Every field of a dataclass."""
    columns = [field.name for field in fields(kind)]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([inert(getattr(row, column)) for column in columns] for row in rows)


def print_table(rows: Sequence[Any], columns: Sequence[str]) -> None:
    """The named fields, without those that are unknown in every row. No value is cut, and a reason wraps."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    shown = [column for column in columns if not rows or any(getattr(row, column) is not None for row in rows)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in shown:
        table.add_column(column, justify="right" if column in _FORMATS else "left", max_width=_WIDTHS.get(column))
    for row in rows:
        table.add_row(*(Text(cell(column, getattr(row, column))) for column in shown))
    Console(width=1000).print(table)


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

"""Options that several commands share."""

from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from ..common.errors import BadInput

HomeOption = Annotated[
    Path | None, Option("--home", metavar="DIR", help="A run's or a member's folder. By default, the latest run.")
]
OwnHomeOption = Annotated[Path, Option("--home", metavar="DIR", help="This member's folder.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
CsvOption = Annotated[bool, Option("--csv", help="Print CSV.")]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one key of the plan, as in privacy.epsilon=2.")
]
CodeOption = Annotated[
    list[Path] | None, Option("--code", metavar="FILE", help="Your copy of a .py file that the plan names. Repeatable.")
]
RayOption = Annotated[str | None, Option("--ray", metavar="ADDRESS", help='Train on this Ray cluster, or on "auto".')]
DirectOption = Annotated[str | None, Option("--rpc", metavar="URL", help="Reach the chain here, past the gateway.")]


def ether(text: str) -> Decimal:
    try:
        if 0 <= (amount := Decimal(text)) <= 10**10 and amount == round(amount, 18):
            return amount
    except InvalidOperation:
        pass
    raise BadParameter("give an amount in ether such as 2.5, with at most 18 decimal places.")


def host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and 1 < int(port) < 2**16):
        raise BadParameter(f"{text!r} should have the form HOST:PORT.")
    return host, int(port)


def refuse_data(plan: Path | None) -> None:
    if plan and plan.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls", ".parquet", ".npz"):
        raise BadInput(
            f"{plan} holds data, and a plan comes first. Write one that names the files, as docs/tables.md shows. "
            "To try one file, use: fedledger check PLAN FILE."
        )


def one_format(json: bool, csv: bool) -> None:
    if json and csv:
        raise BadParameter("give --json or --csv, not both.")

"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

HomeOption = Annotated[
    Path | None, Option("--home", metavar="DIR", help="The run's folder. By default, the latest run.")
]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]

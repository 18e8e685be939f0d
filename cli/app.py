"""The commands. Each imports what it needs when it is called, so that `--help` and a bad plan answer at once."""

import typer

from . import audit, ledger, run

app = typer.Typer(
    help="Train one model across organisations, with privacy, contribution scores and pay that anyone can audit.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(run.run)
app.add_typer(ledger.app, name="ledger")
app.command()(audit.audit)
app.command()(ledger.serve)

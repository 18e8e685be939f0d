"""The commands. Each imports what it needs when it is called, so that `--help` and a bad plan answer at once."""

import typer

from . import audit, check, experiment, ledger, member, models, new, nodes, owner, run, status

app = typer.Typer(
    help="Train one model across organisations, with privacy, contribution scores and pay that anyone can audit.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    suggest_commands=False,  # Click does that too.
)
for group, commands in {
    "On one machine": [new.new, run.run, experiment.experiment, ledger.serve],
    "The model": models.COMMANDS,
    "Reading": [status.status, audit.audit],
    "Owner": [
        owner.create,
        owner.invite,
        owner.start,
        owner.fund,
        owner.reinstate,
        owner.revoke,
        owner.replace,
        owner.close,
    ],
    "Members": [
        check.check,
        member.join,
        nodes.node,
        member.withdraw,
        member.statement,
        member.leave,
        member.rejoin,
        member.approve,
    ],
    "Services": [nodes.chain, nodes.ipfs],
}.items():
    for command in commands:
        app.command(rich_help_panel=group)(command)
app.add_typer(ledger.app, name="ledger", rich_help_panel="Reading")

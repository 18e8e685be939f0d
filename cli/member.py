"""The commands of any member."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..common.errors import BadInput
from .options import CodeOption, CsvOption, DirectOption, JsonOption, OwnHomeOption, one_format
from .output import print_csv, print_json, print_table, printable

if TYPE_CHECKING:
    from ..hosts.creating import Joined
    from ..plan import Plan


def join(
    invite: Annotated[Path, Argument(help="The file that the owner sent.")],
    home: OwnHomeOption,
    data: Annotated[Path | None, Option(metavar="FILE", help="A peer's own records.")] = None,
    shard: Annotated[str | None, Option(metavar="I/N", help="Or a share of the task's data.")] = None,
    code: CodeOption = None,
    screen: Annotated[
        str | None, Option(metavar="FILE", help="Mute records unlike these public ones, or a table's `schema`.")
    ] = None,
    bid: Annotated[float, Option(metavar="AMOUNT", help="A peer's price for an update, if pay is negotiated.")] = 0,
    dataset: Annotated[
        str | None, Option(metavar="NAME", help="The data set whose budget is charged. By default, the file's path.")
    ] = None,
    ceiling: Annotated[float, Option(help="The most epsilon that the data set may ever spend.")] = 8.0,
    host: Annotated[
        str | None, Option(metavar="NAME", help="The name that other aggregators reach this one by.")
    ] = None,
    port: Annotated[int, Option(min=1, max=65534, help="An aggregator's for Raft. IPFS has the next.")] = 7000,
    wait: Annotated[float, Option(min=0, metavar="SECONDS", help="How long to wait for invite and gateway.")] = 0,
    json: JsonOption = False,
) -> None:
    """Make this member's keys, and claim an invite."""
    from ..hosts import creating
    from ..node.retention import notice

    given = creating.read_invite(invite, wait)
    if (given.role == "aggregator") != (host is not None):
        raise BadInput(
            f"an aggregator, and only an aggregator, needs --host. This invite is for the role {given.role}."
        )
    if given.role != "peer" and (data or shard or dataset or screen or bid):
        raise BadInput(f"only a peer has data. This invite is for the role {given.role}.")
    creating.adopt_code(home, given, code or ())
    source = (
        creating.source_of(given.plan, data, shard, dataset, ceiling, screen, bid) if given.role == "peer" else None
    )
    joined = creating.join(home, given, source, (host, port) if host else None, wait)
    if json:
        return print_json(joined)
    print(printable(f"{joined.name} has joined as {joined.role}, with the address {joined.address}."))
    if warning := notice(given.plan):
        print(warning)
    if source:
        pay = given.plan.pay
        for note in joined.notes:
            print(printable(note))
        _print_privacy(joined, given.plan)
        if given.records and joined.records and joined.records > given.records:
            print(
                f"It trains on all of them, and its updates weigh as {given.records:,}, the most that the owner allows."
            )
        print(f"A stake is free {pay.leave_delay_s:,} s after leaving, or after {pay.timeout_s:,} s of standstill.")
        print(f"Nothing is spent, and the stake of {pay.stake:g} is not locked, until the node runs.")
    return print(f"Next, run `fedledger {'audit' if joined.role == 'auditor' else 'node'}` with this --home.")


def _print_privacy(joined: "Joined", plan: "Plan") -> None:
    unit = "people" if plan.task.person else "records"
    print(f"Privacy of each of the {joined.records:,} {unit}, as epsilon at delta {plan.privacy.delta:g}:")
    figures = {
        "spent so far": joined.spent,
        "this plan asks for": joined.asked,
        "both together": joined.after,
        "the ceiling": joined.ceiling,
        "left afterwards": joined.left,
    }
    for name, value in figures.items():
        print(f"  {name:<20}{'no bound' if value is None else f'{value:.2f}'}")


def leave(home: OwnHomeOption, rpc: DirectOption = None, json: JsonOption = False) -> None:
    """Stop being a peer. The stake is free after the plan's delay."""
    act("leave", home, ["peer"], json, rpc=rpc)


def rejoin(home: OwnHomeOption, rpc: DirectOption = None, json: JsonOption = False) -> None:
    """Stake again, once the owner has reinstated this peer."""
    act("rejoin", home, ["peer"], json, rpc=rpc)


def withdraw(home: OwnHomeOption, rpc: DirectOption = None, json: JsonOption = False) -> None:
    """Take this member's pay, and its stake or the rest of the pool once that is free."""
    act("withdraw", home, [], json, rpc=rpc)


def approve(old: str, new: str, home: OwnHomeOption, json: JsonOption = False) -> None:
    """As an aggregator, agree that another is replaced."""
    act("approve", home, ["aggregator"], json, old, new)


def statement(home: OwnHomeOption, rpc: DirectOption = None, json: JsonOption = False, csv: CsvOption = False) -> None:
    """Every movement of this member's money. The owner gets everyone's."""
    from ..hosts.member import Member
    from ..node import statement

    one_format(json, csv)
    member = Member(home, rpc=rpc)
    items = statement.statement(member.history(member.contract()), member.address)
    if json:
        print_json(items)
    elif csv:
        print_csv(statement.Item, items)
    else:
        print_table(items, ["round", "name", "kind", "amount", "transaction"])


def act(action: str, home: Path, roles: Sequence[Any], json: bool, *arguments: Any, rpc: str | None = None) -> None:
    """Do one of `hosts.actions`, and print its answer."""
    from ..hosts import actions
    from ..hosts.member import Member

    answer = getattr(actions, action)(Member(home, *roles, rpc=rpc), *arguments)
    print_json({"result": answer}) if json else print(printable(answer))

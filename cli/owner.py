"""The owner's commands."""

from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..common.errors import BadInput
from .member import act
from .options import DirectOption, JsonOption, OwnHomeOption, SetOption, ether, host_and_port
from .output import print_json, printable


class Role(StrEnum):
    peer = "peer"
    aggregator = "aggregator"
    auditor = "auditor"


def create(
    home: OwnHomeOption,
    host: Annotated[list[str], Option(metavar="NAME", help="The name that members reach this machine by. Repeatable.")],
    plan: Annotated[Path | None, Argument(help="A TOML plan. Without one, every default.")] = None,
    overrides: SetOption = None,
    port: Annotated[int, Option(min=1, max=65534, help="The gateway's. The IPFS swarm has the next.")] = 8443,
    start_with: Annotated[int | None, Option(min=1, metavar="N", help="Start once N peers have staked.")] = None,
    rpc: Annotated[str | None, Option(metavar="URL", help="Another chain, in place of a local one.")] = None,
    confirmations: Annotated[int, Option(min=0, help="Blocks to wait on that chain before believing one.")] = 0,
    ipfs: Annotated[str | None, Option(metavar="URL", help="The API of a separate `fedledger ipfs`.")] = None,
    swarm_key: Annotated[Path | None, Option(metavar="FILE", help="That node's swarm key.")] = None,
    swarm: Annotated[str | None, Option(metavar="HOST:PORT", help="Where aggregators reach that node.")] = None,
    json: JsonOption = False,
) -> None:
    """Make a federation for members on other machines."""
    from ..planfile import load_owners_plan

    chosen = load_owners_plan(plan, overrides or ())
    if len({ipfs is None, swarm_key is None, swarm is None}) > 1:
        raise BadInput("give --ipfs, --swarm-key and --swarm together.")
    if confirmations and not rpc:
        raise BadInput("--confirmations needs --rpc. The local chain makes a block only for a transaction.")
    swarm_at = host_and_port(swarm) if swarm else (host[0], port + 1)

    from ..hosts import creating
    from ..hosts.registry import Settings
    from ..learning.tasks import load_task
    from ..node.founder import prepare, resolve, revealed

    settings = Settings(
        hosts=host,
        port=port,
        replicas=chosen.local.replicas,
        start_with=start_with,
        rpc=rpc,
        confirmations=confirmations,
        ipfs=ipfs,
        swarm_key=swarm_key.absolute() if swarm_key else None,
        swarm=swarm_at,
    )
    chosen = resolve(chosen)
    draft = prepare(chosen, load_task(chosen))
    owner, gateway = creating.create(home, draft, settings), f"https://{host[0]}:{port}"
    if json:
        return print_json(
            {"address": owner.address, "gateway": gateway, "reveals": revealed(chosen), "code": draft.plan.code}
        )
    for line in revealed(chosen):
        print(printable(line))
    if chosen.table:
        print("Nobody sees that before you invite them. To change it, edit the plan and create another --home.")
    for file in draft.plan.code:
        print(printable(f"Members need {file}, and any file beside it that it imports, for `join --code`."))
    print(f"The owner's address is {owner.address}, and members will reach the gateway at {gateway}.")
    return print(
        f"Next, run `fedledger node` here, and `fedledger invite` {settings.replicas} aggregators and the peers."
    )


def invite(
    name: Annotated[str, Argument(help="The member's name on the ledger.")],
    role: Annotated[Role, Option()],
    out: Annotated[Path, Option(metavar="FILE", help="Send this file to the member, and to nobody else.")],
    home: OwnHomeOption,
    records: Annotated[int | None, Option(min=1, max=2**32 - 1, help="The most records that a peer may claim.")] = None,
    funds: Annotated[
        Decimal | None, Option(parser=ether, metavar="AMOUNT", help="Send this, in place of its stake and gas.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Write an invite, which admits one member."""
    from ..common.files import write
    from ..hosts.member import Member
    from ..hosts.registry import Registry

    if out.is_dir() or not out.absolute().parent.is_dir():
        raise BadInput(f"--out {out} should be a file in a folder that exists.")
    made = Registry(Member(home, "owner")).invite(name, role.value, records, funds)
    write(out.absolute(), made.encode())
    if json:
        return print_json({"name": made.name, "role": made.role, "file": str(out)})
    return print(f"Send {out} to {made.name} by a private channel. Whoever has it can join once.")


def start(home: OwnHomeOption, json: JsonOption = False) -> None:
    """Open the first round."""
    act("start", home, ["owner"], json)


def fund(
    amount: Annotated[Decimal, Argument(parser=ether, metavar="AMOUNT")], home: OwnHomeOption, json: JsonOption = False
) -> None:
    """Add to the pool."""
    act("fund", home, [], json, amount)


def reinstate(name: str, home: OwnHomeOption, json: JsonOption = False) -> None:
    """Let a peer back in that was suspended or has left."""
    act("reinstate", home, ["owner"], json, name)


def revoke(name: str, home: OwnHomeOption, json: JsonOption = False) -> None:
    """Void an invite, or shut a member out of the gateway."""
    act("revoke", home, ["owner"], json, name)


def replace(old: str, new: str, home: OwnHomeOption, json: JsonOption = False) -> None:
    """Replace an aggregator, once a majority of them has approved."""
    act("replace", home, ["owner"], json, old, new)


def close(home: OwnHomeOption, rpc: DirectOption = None, json: JsonOption = False) -> None:
    """End the federation once the round in progress is paid. After the timeout, a peer can too."""
    act("close", home, [], json, rpc=rpc)

"""`fedledger status`."""

from ..hosts.sources import is_member, opened
from .options import HomeOption, JsonOption
from .output import print_json, print_table, printable


def status(home: HomeOption = None, json: JsonOption = False) -> None:
    """Who is up, who leads, and whom the round waits for."""
    if home and is_member(home):
        from ..hosts.actions import status_of
        from ..hosts.member import Member

        found = status_of(Member(home))
    else:
        from ..ledger.outline import Outline
        from ..network.home import Home
        from ..network.roster import roster
        from ..node import status

        members, leader = roster(Home.existing(home))
        with opened(home, ipfs=False) as run:
            history = Outline(run.contract).standing()
        found = status.status(history, [status.Presence(*member) for member in members], leader)
    if json:
        return print_json(found)
    print(printable(found.summary))
    if not any(member.up for member in found.members):
        return print("Nothing is running.")
    print(printable(f"leader: {found.leader or 'none'}"), end="\n\n")
    return print_table(found.members, ["name", "role", "joined", "up"])

"""What a member does by hand: each is one transaction or question, and answers with a sentence or a status."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from ..common.errors import BadInput, FedledgerError
from ..ledger.history import History
from ..ledger.outline import Outline
from ..ledger.rpc import Refused
from ..node.status import Presence, Status, status, summary
from ..plan import WEI
from ..storage.sealing import new_key, recipient_of
from .member import Member, NotYet
from .messages import Directory
from .registry import Registry

_CAUSES = {
    "AlreadyExpected": "this peer takes part already",
    "ReplacementPending": "another replacement waits for the next round",
    "NoQuorum": "a majority of the aggregators must first run `fedledger approve` with the same two names",
    "NothingToWithdraw": "there is no unclaimed pay, and no stake that is free yet",
    "NotAggregator": "that is not one of the aggregators in office",
    "NotOwner": "only the owner may, until nothing has moved for pay.timeout_s",
    "TooFewPeers": "fewer than round.min_peers have staked",
    "WrongPhase": "the federation is past that",
    "WrongStatus": "the peer's status does not allow it",
}


def start(owner: Member) -> str:
    return summary(_send(owner, "start"))


def close(member: Member) -> str:
    history = _send(member, "close", "closed by the owner")
    if history.ended is None:
        otherwise = "If too few peers answer it, close again after its deadline."
        return f"The federation ends when round {len(history.rounds)} has been paid. {otherwise}"
    return f"The federation has ended, and the owner can withdraw the {history.refund_wei / WEI:g} left in the pool."


def fund(member: Member, amount: Decimal) -> str:
    return f"The pool holds {_send(member, 'fund', value_wei=int(amount * WEI)).pool_wei / WEI:g}."


def reinstate(owner: Member, name: str) -> str:
    _send(owner, "reinstate", _address(owner, name, "peer"))
    return f"{name} can take part again, once it runs `fedledger rejoin`."


def leave(peer: Member) -> str:
    free = datetime.fromtimestamp(_send(peer, "leave").members[peer.address].unlock_at, UTC)
    return f"{peer.identity.name} has left. `fedledger withdraw` returns its stake from {free:%Y-%m-%d %H:%M:%S} UTC."


def rejoin(peer: Member) -> str:
    history = peer.history(peer.contract())
    held_wei = seat.stake_wei if (seat := history.members.get(peer.address)) else 0
    _send(peer, "join", value_wei=history.terms.stake_wei - held_wei)
    return f"{peer.identity.name} has staked, and its node takes part again."


def revoke(owner: Member, name: str) -> str:
    registry = Registry(owner)
    claim = registry.find(name).claim
    if claim and registry.contract and claim.address in owner.history(owner.contract()).aggregators:
        raise BadInput(f"{name} is an aggregator in office. Replace it first.")
    registry.revoke(name)
    return f"The gateway no longer knows {name}. What it has on the chain stays its own."


def withdraw(member: Member) -> str:
    own = [each for each in _send(member, "withdraw").movements if each.account == member.address]
    parts = (f"{each.kind} of {each.amount_wei / WEI:g}" for each in own if each.transaction == own[-1].transaction)
    return f"{member.identity.name} {' and '.join(parts)} to {member.address}."


def approve(aggregator: Member, old: str, new: str) -> str:
    _send(aggregator, "approve", _address(aggregator, old, "aggregator"), _address(aggregator, new, "aggregator"))
    return f"{aggregator.identity.name} approves that {new} replaces {old}."


def replace(owner: Member, old: str, new: str) -> str:
    """The new reader key is on disk before the chain names it."""
    pair, vault, key = [_address(owner, name, "aggregator") for name in (old, new)], Registry(owner).vault, new_key()
    owner.save("vault.json", vault.model_copy(update={"reader_keys": [*vault.reader_keys, key]}))
    _send(owner, "replace", *pair, recipient_of(key))
    return f"{new} replaces {old} from the next round, with a new reader key."


def status_of(member: Member) -> Status:
    listings = Directory.decode(member.ask("members")).members
    try:
        history = member.history(member.contract())
    except NotYet:
        history = None
    leader = next((listing.name for listing in listings if listing.leading), None)
    return status(history, [Presence(each.name, each.role, each.up, bool(each.address)) for each in listings], leader)


def _send(member: Member, function: str, *arguments: Any, value_wei: int = 0) -> History:
    contract = member.contract()
    history = Outline(contract).history  # Even a rewritten one, since the money is where the chain says.
    try:
        contract.send(member.wallet(contract), function, *arguments, value_wei=value_wei)
    except Refused as refusal:
        cause = next((text for error, text in _CAUSES.items() if f"{error}(" in str(refusal)), None)
        raise FedledgerError(f"cannot {function}: {cause}." if cause else str(refusal)) from None
    contract.refresh(history)
    return history


def _address(member: Member, name: str, role: str) -> str:
    listings = Directory.decode(member.ask("members")).members
    known = {each.name.casefold(): each.address for each in listings if each.role == role and each.address}
    if (address := known.get(name.strip().casefold())) is None:
        raise BadInput(f"no {role} called {name!r} has joined. There are: {', '.join(known) or 'none'}.")
    return address

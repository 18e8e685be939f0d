"""A member's own folder: its keys, its way to the gateway, and what it remembers. The owner is a member too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Protocol, TypeVar

import requests
from filelock import FileLock, Timeout

from ..common import code
from ..common.access import Access
from ..common.errors import BadInput, FedledgerError
from ..common.files import Data, Document, write
from ..ledger.contract import Contract
from ..ledger.history import History
from ..ledger.outline import Outline
from ..ledger.rpc import ChainDown, Rpc
from ..ledger.wallet import Wallet, address_of
from ..plan import Plan
from ..storage.blobs import Blobs
from ..storage.sealing import unseal
from .messages import Place, Role, Secrets, Welcome

D = TypeVar("D", bound=Document)


class Reading(Protocol):
    history: History


R = TypeVar("R", bound=Reading)


class NotYet(FedledgerError):
    """What is needed is not there yet, and may be in a moment."""


class Unknown(FedledgerError):
    """The gateway does not know the token."""


class Rewritten(FedledgerError):
    """The chain no longer has a round that this member saw finalized."""


class Source(Data):
    """A peer's records: a file of its own, or one of so many shards that the task provides."""

    file: Path | None = None
    shard: tuple[int, int] | None = None
    budget: Path
    ceiling: float | None
    screen: str | None = None
    """The path of a file of public records, or the word schema."""
    bid: float = 0.0


class Identity(Document):
    what = "the member's member.json"
    name: str
    role: Role
    gateway: str
    plan: Plan
    key: str
    age_key: str
    token: str
    source: Source | None = None
    place: Place | None = None


class Seen(Document):
    """The last finalized round that this member saw."""

    what = "the member's seen.json"
    round: int
    result: str
    """The CIDs of its report and its model."""


class Member:
    def __init__(self, path: Path, *roles: Role, rpc: str | None = None) -> None:
        """The member in a folder, which must have one of `roles` if any is given. `rpc` bypasses the gateway."""
        self.path, self._rpc = path.expanduser().absolute(), rpc
        if (identity := self.load("member.json", Identity)) is None:
            raise BadInput(f"{self.path} is no member's folder. Make one with `fedledger create` or `fedledger join`.")
        if roles and identity.role not in roles:
            raise BadInput(
                f"that is for the role {' or '.join(roles)}, and {identity.name} has the role {identity.role}."
            )
        self.identity, self.address = identity, address_of(identity.key)
        self.access = Access(self.path / "certificate.pem", identity.token)
        self._seen: Seen | None = None
        code.recall(self.path)

    def load(self, name: str, kind: type[D]) -> D | None:
        return kind.decode(path.read_bytes()) if (path := self.path / name).is_file() else None

    def save(self, name: str, document: Document) -> None:
        write(self.path / name, document.encode())

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            lock = FileLock(self.path / "lock").acquire(timeout=1)
        except Timeout:
            raise BadInput(f"a node is running in {self.path} already.") from None
        with lock:
            yield

    def ask(self, action: str, question: Document | None = None) -> bytes:
        return ask(self.identity.gateway, self.access, action, question)

    def welcome(self, fresh: bool = False) -> Welcome:
        """The gateway's latest, which is kept, so that this member can reach its money without the gateway."""
        known = self.load("welcome.json", Welcome)
        welcome = known if self._rpc and known and not fresh else Welcome.decode(self.ask("welcome"))
        if known and known.contract != welcome.contract:
            raise Rewritten(f"the gateway no longer names the contract that this member joined, {known.contract}.")
        if welcome.contract and welcome is not known:
            self.save("welcome.json", welcome)
        return welcome

    def secrets(self) -> Secrets:
        if (sealed := self.welcome(fresh=True).secrets) is None:
            raise NotYet(f"{self.identity.name} has no reader key: it is no auditor, and no aggregator in office.")
        return Secrets.decode(unseal(bytes.fromhex(sealed), self.identity.age_key))

    def contract(self) -> Contract:
        if (welcome := self.welcome()).contract is None:
            raise NotYet("there is no contract yet: the owner's node deploys it once every aggregator has joined.")
        rpc = Rpc(self._rpc) if self._rpc else Rpc(f"{self.identity.gateway}/rpc", access=self.access)
        return Contract(rpc, welcome.contract, welcome.confirmations)

    @cached_property
    def blobs(self) -> Blobs:
        return Blobs(self.identity.gateway, self.access)

    def wallet(self, contract: Contract) -> Wallet:
        return Wallet(contract.rpc, self.identity.key)

    def history(self, contract: Contract) -> History:
        """Where the federation stands. It lacks the peers' answers to all but the last two rounds."""
        return self.checked(contract, Outline).standing()

    def checked(self, contract: Contract, read: Callable[[Contract], R]) -> R:
        """A reading of the contract, whose history must still hold what this member has seen."""
        # A node and commands share the folder. What another saves after this point may be newer than the history.
        self._seen = self.load("seen.json", Seen)
        try:
            reading = read(contract)
        except BadInput:
            raise Rewritten(f"the chain's history was rewritten: the contract {contract.address} is gone.") from None
        self.remember(reading.history)
        return reading

    def remember(self, history: History) -> None:
        """Check and note a history that was read no earlier than the last call of `checked`."""
        seen, finalized = self._seen, history.finalized
        if seen and (found := _result_of(history, seen.round)) != seen.result:
            now = "another result" if found else f"only {len(finalized)} rounds"
            raise Rewritten(
                f"the chain's history was rewritten: this member saw round {seen.round} finalized, and the chain "
                f"now has {now}. Ask whoever runs the chain to restore it. To accept the new history instead, "
                f"delete {self.path / 'seen.json'}."
            )
        if len(finalized) > (seen.round if seen else 0):
            self._seen = Seen(round=len(finalized), result=_result_of(history, len(finalized)))
            if (saved := self.load("seen.json", Seen)) is None or saved.round < len(finalized):
                self.save("seen.json", self._seen)


def _result_of(history: History, number: int) -> str:
    result = history.finalized[number - 1].result if 0 < number <= len(history.finalized) else None
    return f"{result.report} {result.model}" if result else ""


def ask(gateway: str, access: Access, action: str, question: Document | None) -> bytes:
    """Put a question to the gateway's desk."""
    with requests.Session() as session:
        access.configure(session)
        try:
            reply = session.post(f"{gateway}/desk/{action}", question.encode() if question else b"", timeout=10)
        except requests.exceptions.SSLError as error:
            raise ChainDown(f"{gateway} did not show the certificate in the invite: {error}") from None
        except OSError:
            raise ChainDown(
                f"the gateway at {gateway} does not answer: the owner's node or the network is down."
            ) from None
    if reply.status_code == 400:
        raise BadInput(reply.text[:500])
    if reply.status_code in (401, 403):
        if action == "claim":
            raise Unknown(f"the gateway at {gateway} does not know this invite. An invite works only once.")
        raise Unknown(f"the gateway at {gateway} does not know this member. Run `fedledger join` until it succeeds.")
    if not reply.ok:
        raise ChainDown(f"the gateway at {gateway} answered {reply.status_code}: {reply.text[:200]}")
    return reply.content

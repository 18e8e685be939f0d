"""An aggregator replica: does the I/O that the ballot asks for, round after round."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from ..common.errors import FedledgerError
from ..common.files import Document, Unreadable
from ..consensus.log import RaftLog
from ..consensus.round import Ballot, Finalize, Prepare, Propose, Publish, Verify
from ..ledger.history import Round
from ..ledger.results import Result
from ..ledger.rpc import Refused
from ..ledger.wallet import Wallet
from ..ledger.watch import Watch
from ..storage.blobs import StorageDown, Unavailable
from .federation import Federation
from .settler import Settler

log = logging.getLogger(__name__)

TICK_S = 0.1
MESSAGES_A_STEP = 8


class Vote(Document):
    what = "a vote"
    result: Result
    signature: str = Field(pattern="^[0-9a-f]{130}$")


@dataclass(frozen=True)
class Cluster:
    """Where this replica and the others speak Raft."""

    address: str
    others: Sequence[str]
    password: str
    folder: Path


class Aggregator:
    def __init__(
        self,
        federation: Federation,
        watch: Watch,
        key: str,
        reader_keys: str,
        cluster: Cluster,
        on_lead: Callable[[bool], object] = lambda _: None,
    ) -> None:
        self._federation, self._contract, self._history = federation, federation.contract, federation.history
        self._watch = watch
        self._key = key
        self._wallet = Wallet(self._contract.rpc, key)
        self._on_lead = on_lead
        self.settler = Settler(federation, reader_keys, cluster.folder.parent)
        self._on_duty = True
        self._number, self._votes_heard, self._close_at, self._leading = 0, 0, 0.0, False
        self._early: dict[str, tuple[Result, bytes]] = {}
        self._ballot: Ballot[Result] | None = None
        self._messages: deque[str] = deque(maxlen=256)
        self._replicas = self._history.aggregators
        self._raft = RaftLog(cluster.address, cluster.others, cluster.password, cluster.folder, self._post, watch.post)

    @property
    def leading(self) -> bool:
        return self._raft.leading

    def run(self, tick: Callable[[], object] = lambda: None) -> None:
        """Take part until the federation ends or a replica is replaced. `tick` is called between steps."""
        try:
            while self._history.ended is None and self._history.aggregators == self._replicas:
                self._read_messages()
                with self._watch.racing():
                    busy = self._step()
                self._watch.wait(0 if busy or self._messages else TICK_S)
                tick()
                self._history.forget(len(self._history.finalized) - 1)
            self._keep(len(self._history.finalized))
        finally:
            self._raft.close()

    def _step(self) -> bool:
        """Do the next thing, and say whether there was one."""
        if self._leading != self._raft.leading:
            self._leading = self._raft.leading
            log.info("%s in term %d", "leading" if self._leading else "following", self._raft.term)
            self._on_lead(self._leading)
        if (current := self._history.current) is None:
            return False
        if self._ballot is None or current.number != self._number:
            self._ballot = self._begin(current)
        if (self._on_duty or self._leading) and len(found := self.settler.findings) < len(current.submissions):
            self.settler.examine(current, next(peer for peer in current.submissions if peer not in found))
            return True
        if not current.closed:
            self._close_if_late(current)
            return False
        for vote in current.votes[self._votes_heard :]:
            self._hear(*vote)
        self._votes_heard = len(current.votes)
        self._ballot.closed(time.monotonic())
        return self._act(current, self._ballot)

    def _begin(self, current: Round) -> Ballot[Result]:
        self._keep(current.number - 1)
        self._number, self._votes_heard = current.number, 0
        # By this replica's own clock, so that peers get a whole deadline after everything was down.
        self._close_at = time.monotonic() + self._history.terms.deadline_s
        wary, me, replicas = False, self._wallet.address, self._history.aggregators
        self._on_duty = me in replicas[: self._history.quorum]
        if current.number > 1 and (last := self._history.rounds[current.number - 2]).result:
            signers = {self._contract.domain.signer(last.result, signature) for signature in last.signatures}
            self._on_duty = me in signers
            wary = bool(last.votes)
        patience_s = self._federation.plan.round.patience_s
        ballot: Ballot[Result] = Ballot(me, replicas, current.number, patience_s, self._on_duty, wary)
        for signer, (result, signature) in self._early.items():
            if result.round == current.number:
                ballot.heard(signer, result, signature)
        return ballot

    def _keep(self, number: int) -> None:
        """Move on to a finalized round, and pin its files. A quorum has checked them. A spare gets them only now."""
        files = self.settler.follow(number)
        try:
            self._federation.blobs.pin(*files, timeout_s=self._federation.fetch_s * len(files))
        except Unavailable as error:
            log.warning("round %d: this replica has no copy of a file: %s", number, error)

    def _close_if_late(self, current: Round) -> None:
        due = self._close_at + (0 if self._leading else 1)
        if time.monotonic() > due and current.answers >= self._history.terms.min_peers:
            self._close_at = time.monotonic() + 1
            with suppress(Refused):  # Another was first, or the chain's clock is behind ours.
                self._contract.send(self._wallet, "closeRound", current.number, gas=100_000)

    def _act(self, current: Round, ballot: Ballot[Result]) -> bool:
        match ballot.next(time.monotonic(), self._leading, self._raft.term):
            case Prepare():
                self.settler.prepare(current)
            case Propose():
                self._sign(ballot, self.settler.propose(current), "proposed")
            case Verify(result):
                self._verify(current, ballot, result)
            case Publish(result, signature, "raft"):
                self._raft.publish(Vote(result=result, signature=signature.hex()).encode().decode())
            case Publish(result, signature):
                log.warning("round %d: voting through the chain", current.number)
                self._contract.send(self._wallet, "vote", result.to_abi(), signature)
            case Finalize(result, signatures):
                self._contract.finalize(self._wallet, result, signatures)
                log.info("round %d: finalized", current.number)
            case None:
                return False
        return True

    def _verify(self, current: Round, ballot: Ballot[Result], result: Result) -> None:
        try:
            self.settler.verify(current, result)
        except StorageDown:
            raise
        except FedledgerError as error:
            log.warning("round %d: refused %s: %s", current.number, result.report, error)
            ballot.refused(result, time.monotonic())
        else:
            self._sign(ballot, result, "verified")

    def _sign(self, ballot: Ballot[Result], result: Result, why: str) -> None:
        ballot.signed(result, self._contract.domain.sign(result, self._key))
        log.info("round %d: %s %s", result.round, why, result.report)

    def _post(self, message: str) -> None:
        """Called in Raft's thread, which must stay free for heartbeats. A flood can crowd out only Raft's messages."""
        if len(message) <= 1000 + 150 * len(self._history.members):
            self._messages.append(message)
            if len(self._messages) == 1:
                self._watch.post()

    def _read_messages(self) -> None:
        for _ in range(min(len(self._messages), MESSAGES_A_STEP)):
            with suppress(Unreadable, UnicodeError):
                vote = Vote.decode(self._messages.popleft().encode())
                self._hear(vote.result, bytes.fromhex(vote.signature))

    def _hear(self, result: Result, signature: bytes) -> None:
        if result.round < self._number or len(result.scores) + len(result.penalties) > 2 * len(self._history.members):
            return
        signer = self._contract.domain.signer(result, signature)
        if signer is None or signer not in self._history.aggregators:
            return
        if self._ballot and result.round == self._number:
            self._ballot.heard(signer, result, signature)
        else:
            self._early[signer] = result, signature

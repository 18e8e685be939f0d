"""Settles rounds from the files on IPFS. Leader, follower and auditor all go through `Settler._settle`."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..common.cid import Cid
from ..common.errors import FedledgerError
from ..common.files import Document
from ..learning.agreement import Agreement, Mismatch
from ..learning.settlement import Outcome, Share, settle
from ..learning.state import Memory, Model, State
from ..learning.validation import Validation
from ..ledger.history import Round
from ..ledger.results import HALVING, Result
from ..storage.sealing import recipient_of, seal, unseal
from .documents import MAX_BYTES, NOT_HELD, SLASHED, Line, Report, read
from .federation import Federation, encode_model
from .owner import open_validation
from .updates import Finding, examine

GLANCE_S = 0.3
NOTHING = Share(evidence=0.0, weight=0.0, score=0.0, harmful=False)


class Workings(Document):
    """The sealed side of a report: the agreed numbers, and what the next round starts from."""

    what = "the report's workings"
    numbers: list[float]
    memory: Memory
    moments: list[Cid]
    """Of the aggregators' optimiser, each stored as a model is."""


@dataclass(frozen=True)
class Settled:
    verdicts: dict[str, str]
    numbers: list[float]
    outcome: Outcome


class Settler:
    """Works on one round at a time: the one after the round that `follow` was last given."""

    def __init__(self, federation: Federation, reader_keys: str) -> None:
        """`reader_keys` has a line for each key, since each replacement of an aggregator brings a new one."""
        self._federation = federation
        self._blobs = federation.blobs
        self._keys = {recipient_of(key): key for key in reader_keys.split()}
        records = open_validation(federation.charter, self._blobs, self._key(federation.charter.reader))
        self._validation = Validation(federation.network, records)
        self._models: dict[str, Model] = {}
        self.findings: dict[str, Finding] = {}
        self.follow(0)

    def follow(self, number: int) -> list[str]:
        """Start from a finalized round, or from the first model for 0. Returns the CIDs of the round's own files."""
        history = self._federation.history
        result = history.rounds[number - 1].result if number else None
        report = read(self._blobs, result.report, Report) if result else None
        workings = self._workings(report) if report else Workings(numbers=[], memory=Memory(), moments=[])
        memory, moments = workings.memory, tuple(map(self._federation.weights, workings.moments))
        cids = {anchor: history.model(anchor) for anchor in memory.anchors}
        self._models = {cid: self._model(cid) for cid in cids.values()}
        self._state = State(memory, {anchor: self._models[cid] for anchor, cid in cids.items()}, moments)
        self._settled: Settled | None = None
        self.findings = {}
        return [result.model, result.report, report.workings, *workings.moments] if result and report else []

    def examine(self, current: Round, peer: str, insist: bool = False) -> Finding:
        """The finding on a submission. A file that was missing is looked for again: briefly, unless `insist`."""
        if peer not in self.findings or self.findings[peer].verdict == "missing":
            timeout_s = self._federation.fetch_s if insist or peer not in self.findings else GLANCE_S
            key = self._key(self._federation.reader(current))
            self.findings[peer] = examine(self._federation, current, peer, key, timeout_s)
        return self.findings[peer]

    def prepare(self, current: Round) -> Settled:
        """Settle a closed round by this replica's own numbers."""
        return self._settle(current, {peer: self.examine(current, peer) for peer in _peers(current)}, None)

    def propose(self, current: Round) -> Result:
        """Settle a closed round, and put its model and report on IPFS."""
        settled = self.prepare(current)
        outcome, model = settled.outcome, current.base
        if outcome.shares:
            model = self._store(outcome.model.weights)
            self._models[model] = outcome.model
        moments = list(map(self._store, outcome.moments))
        workings = Workings(numbers=settled.numbers, memory=outcome.memory, moments=moments).encode()
        sealed = self._blobs.add(seal(workings, self._federation.reader(current)))
        report = _report(current, self.findings, outcome, model, sealed)
        return _result(report, self._blobs.add(report.encode()), outcome)

    def verify(self, current: Round, result: Result, *, finalized: bool = False) -> Report:
        """Recompute a result by its own agreed numbers, and raise `Mismatch` where it is wrong.

        Once a round is finalized, a file that its report calls missing may have turned up, so that verdict stands.
        """
        report = read(self._blobs, result.report, Report)
        if [(line.peer, line.update) for line in report.lines] != [
            (p, current.submissions[p]) for p in _peers(current)
        ]:
            raise Mismatch("the report does not list the submissions that are on the chain")
        if report.round != current.number:
            raise Mismatch(f"the report is of round {report.round}")
        findings = {line.peer: self._confirm(current, line, finalized) for line in report.lines}
        workings = self._workings(report)
        outcome = (settled := self._settle(current, findings, workings.numbers)).outcome

        same_bits = _same_bits(self._model(result.model).weights, outcome.model.weights)
        if not same_bits or (not outcome.shares and result.model != current.base):
            raise Mismatch(f"the model {result.model} is not the one that the updates give")
        expected = _report(current, findings, outcome, result.model, report.workings)
        _compare_books(result, _result(expected, result.report, outcome))
        if wrong := [name for name in Report.model_fields if getattr(report, name) != getattr(expected, name)]:
            raise Mismatch(f"the report is wrong in its {' and '.join(wrong)}")
        if (
            (workings.numbers, workings.memory) != (settled.numbers, outcome.memory)
            or len(workings.moments) != len(outcome.moments)
            or not all(map(_same_bits, map(self._federation.weights, workings.moments), outcome.moments))
        ):
            raise Mismatch("the report's workings carry a wrong state into the next round")
        self._models[result.model] = outcome.model
        return report

    def _settle(self, current: Round, findings: Mapping[str, Finding], numbers: list[float] | None) -> Settled:
        verdicts = {peer: str(finding.verdict) for peer, finding in findings.items()}
        last = self._settled
        if last and last.verdicts == verdicts and numbers == last.numbers:
            return last
        agree = Agreement(self._federation.plan.round.tolerance, numbers)
        updates = [finding.update for finding in findings.values() if finding.update]
        outcome = settle(self._federation.plan, current.number, self._state, updates, agree)
        self._settled = Settled(verdicts, agree.numbers, outcome)
        return self._settled

    def _confirm(self, current: Round, line: Line, finalized: bool) -> Finding:
        own = self.examine(current, line.peer, insist=line.verdict not in NOT_HELD)
        if line.verdict in NOT_HELD and (own.verdict in NOT_HELD or (finalized and line.verdict == "missing")):
            return Finding(line.verdict)
        if own.verdict in NOT_HELD:
            raise Mismatch(f"the stored update of {line.peer} is not the one that was counted: {own.cause}")
        if own.verdict != line.verdict:
            raise Mismatch(f"the update of {line.peer} is called {line.verdict}, and is {own.verdict}")
        return own

    def _store(self, weights: Tensor) -> str:
        return self._blobs.add(encode_model(self._federation.network, weights))

    def _model(self, cid: str) -> Model:
        return self._models.get(cid) or Model(self._federation.weights(cid), self._validation)

    def _workings(self, report: Report) -> Workings:
        key = self._key(self._federation.reader(self._federation.history.rounds[report.round - 1]))
        return Workings.decode(unseal(self._blobs.get(report.workings, MAX_BYTES), key))

    def _key(self, reader: str) -> str:
        if reader not in self._keys:
            raise FedledgerError(f"this member lacks the key of the reader {reader}")
        return self._keys[reader]


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(torch.int32), other.view(torch.int32))


def _peers(current: Round) -> list[str]:
    return sorted(current.submissions, key=str.lower)


def _report(current: Round, findings: Mapping[str, Finding], outcome: Outcome, model: str, workings: str) -> Report:
    lines = []
    for peer in _peers(current):
        finding, share = findings[peer], outcome.shares.get(peer, NOTHING)
        lines.append(
            Line(
                peer=peer,
                update=current.submissions[peer],
                verdict=finding.verdict,
                size_bytes=finding.size_bytes,
                records=finding.update.records if finding.update else 0,
                bid=finding.update.bid if finding.update else 0.0,
                evidence=share.evidence,
                weight=round(share.weight, 6) or float(f"{share.weight:.1g}"),  # 0 says that it was left out.
            )
        )
    return Report(
        round=current.number,
        base=current.base,
        model=model,
        workings=workings,
        loss=round(outcome.loss, 4),
        metrics={name: round(value, 4) for name, value in outcome.metrics.items()},
        progress=round(outcome.progress, 4),
        lines=lines,
    )


def _result(report: Report, cid: str, outcome: Outcome) -> Result:
    penalised = (
        line for line in report.lines if line.verdict in SLASHED or outcome.shares.get(line.peer, NOTHING).harmful
    )
    return Result(
        round=report.round,
        model=report.model,
        report=cid,
        scores=tuple((peer, int(share.score * HALVING)) for peer, share in outcome.shares.items()),
        penalties=tuple((line.peer, line.verdict in SLASHED) for line in penalised),
    )


def _compare_books(signed: Result, expected: Result) -> None:
    if signed == expected:
        return
    for what, field in ("score", "scores"), ("penalty", "penalties"):
        given, due = dict(getattr(signed, field)), dict(getattr(expected, field))
        for peer in given | due:
            if given.get(peer) != due.get(peer):
                raise Mismatch(
                    f"the {what} of {peer} is signed as {given.get(peer)}, and recomputes to {due.get(peer)}"
                )
    raise Mismatch("the signed result does not name each peer once, in the order of their addresses")

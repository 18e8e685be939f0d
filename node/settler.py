"""Settles rounds from the files on IPFS. Leader, follower and auditor all go through `Settler._settle`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..common.cid import Cid
from ..common.errors import FedledgerError
from ..common.files import Document
from ..learning.agreement import Agreement, Mismatch
from ..learning.settlement import Outcome, Share, settle
from ..learning.state import Memory, Model, State
from ..learning.validation import Validation
from ..learning.vectors import Shelf, Vector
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

    def __init__(self, federation: Federation, reader_keys: str, folder: Path | None = None) -> None:
        """`reader_keys` has a line for each key, since each replacement of an aggregator brings a new one.

        Updates and earlier models that do not fit in memory wait in `folder`, or among the system's temporary files.
        """
        self._federation = federation
        self._blobs = federation.blobs
        self._keys = {recipient_of(key): key for key in reader_keys.split()}
        records = open_validation(federation.charter, self._blobs, self._key(federation.charter.reader))
        self._validation = Validation(federation.network, records)
        self._shelf = Shelf(federation.network.size, folder)
        self._models: dict[str, Model] = {}
        self._signed: tuple[str, Report, Workings] | None = None
        self.findings: dict[str, Finding] = {}
        self.follow(0)

    def follow(self, number: int) -> list[str]:
        """Start from a finalized round, or from the first model for 0. Returns the CIDs of the round's files.

        No model is fetched until it is needed, which on a spare replica may be never.
        """
        history = self._federation.history
        self._settled: Settled | None = None
        self._start, self.findings, files = Workings(numbers=[], memory=Memory(), moments=[]), {}, []
        if result := history.rounds[number - 1].result if number else None:
            if self._signed and self._signed[0] == result.report:
                _, report, self._start = self._signed
            else:
                self._start = self._workings(report := read(self._blobs, result.report, Report))
            held = (line.update for line in report.lines if line.verdict not in NOT_HELD)
            files = [result.model, result.report, report.workings, *self._start.moments, *held]
        needed = {*map(history.model, self._start.memory.anchors), *self._start.moments}
        self._models = {cid: model for cid, model in self._models.items() if cid in needed}
        return files

    def examine(self, current: Round, peer: str, insist: bool = False) -> Finding:
        """The finding on a submission. A file that was missing is looked for again: briefly, unless `insist`."""
        if peer not in self.findings or self.findings[peer].verdict == "missing":
            timeout_s = self._federation.fetch_s if insist or peer not in self.findings else GLANCE_S
            key = self._key(self._federation.reader(current))
            finding = examine(self._federation, current, peer, key, timeout_s)
            if update := finding.update:
                finding = replace(finding, update=replace(update, vector=self._shelf.keep(update.vector)))
            self.findings[peer] = finding
        return self.findings[peer]

    def prepare(self, current: Round) -> Settled:
        """Settle a closed round by this replica's own numbers."""
        return self._settle(current, {peer: self.examine(current, peer) for peer in _peers(current)}, None)

    def propose(self, current: Round) -> Result:
        """Settle a closed round, and put its model and report on IPFS."""
        settled = self.prepare(current)
        outcome = settled.outcome
        model = self._store(outcome.model.vector) if outcome.shares else current.base
        moments = list(map(self._store, outcome.moments))
        workings = Workings(numbers=settled.numbers, memory=outcome.memory, moments=moments)
        sealed = self._blobs.add(seal(workings.encode(), self._federation.reader(current)))
        report = _report(current, self.findings, outcome, model, sealed)
        self._remember(cid := self._blobs.add(report.encode()), report, workings, outcome)
        return _result(report, cid, outcome)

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

        if not self._is_stored(result.model, outcome.model.vector) or (
            not outcome.shares and result.model != current.base
        ):
            raise Mismatch(f"the model {result.model} is not the one that the updates give")
        expected = _report(current, findings, outcome, result.model, report.workings)
        _compare_books(result, _result(expected, result.report, outcome))
        if wrong := [name for name in Report.model_fields if getattr(report, name) != getattr(expected, name)]:
            raise Mismatch(f"the report is wrong in its {' and '.join(wrong)}")
        if (
            (workings.numbers, workings.memory) != (settled.numbers, outcome.memory)
            or len(workings.moments) != len(outcome.moments)
            or not all(map(self._is_stored, workings.moments, outcome.moments))
        ):
            raise Mismatch("the report's workings carry a wrong state into the next round")
        self._remember(result.report, report, workings, outcome)
        return report

    def _remember(self, cid: str, report: Report, workings: Workings, outcome: Outcome) -> None:
        """What the next round starts from, if this result is the one that is finalized."""
        self._signed = cid, report, workings
        self._models[report.model] = outcome.model
        for name, moment in zip(workings.moments, outcome.moments, strict=True):
            self._models.setdefault(name, Model(moment, self._validation))

    def _settle(self, current: Round, findings: Mapping[str, Finding], numbers: list[float] | None) -> Settled:
        verdicts = {peer: str(finding.verdict) for peer, finding in findings.items()}
        last = self._settled
        if last and last.verdicts == verdicts and numbers == last.numbers:
            return last
        agree = Agreement(self._federation.plan.round.tolerance, numbers)
        updates = [finding.update for finding in findings.values() if finding.update]
        memory, model_after = self._start.memory, self._federation.history.model
        models = {anchor: self._model(model_after(anchor)) for anchor in memory.anchors}
        state = State(memory, models, tuple(self._model(cid).vector for cid in self._start.moments))
        outcome = settle(self._federation.plan, current.number, state, updates, agree)
        outcome.model.vector = self._shelf.keep(outcome.model.vector)
        outcome = replace(outcome, moments=tuple(map(self._shelf.keep, outcome.moments)))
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

    def _store(self, weights: Vector) -> str:
        return self._blobs.add(encode_model(self._federation.network, weights[:]))

    def _is_stored(self, cid: str, weights: Vector) -> bool:
        return torch.equal(self._federation.weights(cid).view(torch.int32), weights[:].view(torch.int32))

    def _model(self, cid: str) -> Model:
        if cid not in self._models:
            self._models[cid] = Model(self._shelf.keep(self._federation.weights(cid)), self._validation)
        return self._models[cid]

    def _workings(self, report: Report) -> Workings:
        key = self._key(self._federation.reader(self._federation.history.rounds[report.round - 1]))
        return Workings.decode(unseal(self._blobs.get(report.workings, MAX_BYTES), key))

    def _key(self, reader: str) -> str:
        if reader not in self._keys:
            raise FedledgerError(f"this member lacks the key of the reader {reader}")
        return self._keys[reader]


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

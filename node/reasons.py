"""Why a peer was paid what it was in a round, in plain words."""

from collections.abc import Iterator

from ..learning.scorers.evidence import Evidence
from ..ledger.history import History, Member, Round
from ..plan import WEI
from .documents import Line, Report, Verdict

LEFT_OUT: dict[Verdict, str] = {
    "missing": "its file could not be fetched from IPFS",
    "too-large": "its file is larger than the model",
    "unreadable": "its file is not a sealed update",
    "stale": "it was made for another round or federation",
    "non-finite": "it holds NaN, infinity or values far beyond any training",
    "copied": "its file names another peer as the sender",
    "wrong-tensors": "its tensors are not the model's",
}


def reason(history: History, finalized: Round, member: Member, report: Report | None, line: Line | None) -> str:
    peer = member.address
    if peer not in finalized.submissions:
        return f"{finalized.away[peer].capitalize()}." if peer in finalized.away else "Sent no update in time."
    if report and line:
        sentences = list(_judgement(report, line, scored=peer in finalized.scores))
    else:
        sentences = ["The update was scored." if peer in finalized.scores else "The update was left out."]
    sentences += _pay(history, finalized, peer)
    if finalized.penalties.get(peer):
        sentences.append(f"That cost its stake of {finalized.burned_wei[peer] / WEI:g} and its seat.")
    elif peer in finalized.penalties:
        sentences.append("It was suspended, since its evidence so far is strongly negative. It keeps its stake.")
    return " ".join(sentences)


def _judgement(report: Report, line: Line, scored: bool) -> Iterator[str]:
    if line.verdict != "usable":
        yield f"The update was left out: {LEFT_OUT[line.verdict]}."
        return
    if not scored:
        yield "The round had too few usable updates, so nothing was scored."
        return
    total = sum(max(0.0, other.evidence) for other in report.lines)
    if line.evidence > 0:
        share = line.evidence / total
        yield f"The update predicted the validation labels, with {share:.0%} of the round's evidence."
    elif line.evidence < 0:
        yield "The update pointed away from the validation labels."
    else:
        yield "The update showed nothing new beyond chance."
    if line.evidence:
        yield f"The round brought {report.progress:g} halvings." if report.progress else "The loss did not improve."
    if line.evidence > 0 and report.progress and total < Evidence.convincing:
        yield f"With {total:g} points of evidence, of the {Evidence.convincing:g} needed, it is paid only in part."
    if not line.weight:
        yield "It was left out of the model."


def _pay(history: History, finalized: Round, peer: str) -> Iterator[str]:
    score, paid_wei = finalized.scores.get(peer, 0), finalized.paid_wei.get(peer, 0)
    rise = finalized.rises.get(peer, 0)
    if score < 0:
        yield "Its running score fell, and must pass its old high before it is paid again."
    elif rise < score:
        yield f"{'Part' if rise else 'All'} of this score only made up for earlier losses."
    if paid_wei < history.terms.due_wei(rise):
        yield "The pool could not cover the round, and was shared in proportion."

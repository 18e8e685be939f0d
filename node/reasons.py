"""Why a peer was paid what it was in a round, in plain words."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..common.code import is_reference
from ..ledger.history import History, Round
from ..ledger.results import HALVING
from ..plan import WEI, Plan
from ..plan.terms import BY_THE_ROUND, MAX_EXACT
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

# For each scorer: what positive, zero and negative evidence mean.
SHOWN: dict[str, tuple[str, ...]] = {
    "evidence": (
        "The update predicted the validation labels",
        "The update showed too little beyond chance, or the peer's latest ones worked against the model",
        "The update pointed away from the validation labels",
    ),
    "equal": ("The update counted like every other",),
    "size": ("The update counted by its number of records",),
    "leave-one-out": (
        "The update lowered the loss of the others' mean",
        "The update changed the loss of the others' mean too little to count",
        "The update raised the loss of the others' mean",
    ),
    "shapley": (
        "On average over all coalitions the update lowered the loss",
        "On average over all coalitions the update changed the loss too little to count",
        "On average over all coalitions the update raised the loss",
    ),
    "gtg": (
        "On average over a sample of coalitions the update lowered the loss",
        "The update, or all of them together, changed the loss too little to count",
        "On average over a sample of coalitions the update raised the loss",
    ),
}
UNKNOWN_SCORER = "The scorer found for the update", "The scorer gave it no evidence", "The scorer found against it"

# For each rule: what a weight of 0 means.
WEIGHTLESS = {
    "trust": "It was left out of the model, since it or the peer's earlier ones worked against the model.",
    "median": "None of its values was a median, so it had no part in the model.",
    "trimmed-mean": "All of its values were trimmed, so it had no part in the model.",
    "krum": "It was left out of the model, since Krum takes only the most central update.",
    "multi-krum": "It was left out of the model, as one of the least central updates.",
    "cosine": "It was left out of the model, since its direction was too far from the others'.",
}


class Reasons:
    """For one round. The report and the plan come from IPFS. Without them, this says what the chain knows."""

    def __init__(self, history: History, finalized: Round, report: Report | None, plan: Plan | None) -> None:
        self._history, self._finalized, self._report, self._plan = history, finalized, report, plan
        evidence = [line.evidence for line in report.lines] if report else []
        self._sums = _Sums(_positive(evidence), _positive(finalized.scores.values()))

    def of(self, peer: str, line: Line | None) -> str:
        finalized, report, plan = self._finalized, self._report, self._plan
        if peer not in finalized.submissions:
            if peer in finalized.away:
                return f"{finalized.away[peer].capitalize()}."
            return "Sat the round out." if peer in finalized.sat_out else "Sent no update in time."
        if report and line and plan:
            sentences = list(_judgement(plan, finalized, report, line, self._sums))
        else:
            sentences = ["The update was scored." if peer in finalized.scores else "The update was left out."]
        sentences += _pay(self._history, finalized, peer)
        if finalized.penalties.get(peer):
            sentences.append(f"That cost its stake of {finalized.burned_wei[peer] / WEI:g} and its seat.")
        elif peer in finalized.penalties:
            known = plan and not is_reference(plan.pay.payout)
            why = ", since its updates so far pointed strongly away from the validation labels" if known else ""
            sentences.append(f"It was suspended{why}. It keeps its stake.")
        return " ".join(sentences)


class _Sums(NamedTuple):
    evidence: float
    scores: float


def _positive(values: Iterable[float]) -> float:
    return sum([value for value in values if value > 0])


def _judgement(plan: Plan, finalized: Round, report: Report, line: Line, sums: _Sums) -> Iterator[str]:
    if line.verdict != "usable":
        yield f"The update was left out: {LEFT_OUT[line.verdict]}."
        return
    if line.peer not in finalized.scores:
        yield "The round had too few usable updates, so nothing was scored."
        return
    yield _evidence(plan.aggregation.scorer, len(finalized.scores), line, sums.evidence)
    yield from _score(plan, finalized, report, line, sums.scores)
    if line.weight:
        return
    if plan.pay.payout == "negotiated" and not finalized.scores[line.peer] and any(finalized.scores.values()):
        yield "So it was left out of the model."
    elif is_reference(plan.pay.payout):  # It may have taken the weight before the rule saw the update.
        yield "It had no weight in the model."
    else:
        yield WEIGHTLESS.get(plan.aggregation.rule, "It had no weight in the model.")


def _evidence(scorer: str, count: int, line: Line, total: float) -> str:
    words = SHOWN.get("gtg" if scorer == "shapley" and count > MAX_EXACT else scorer, UNKNOWN_SCORER)
    if line.evidence <= 0:
        return f"{words[2 if line.evidence else 1]}."
    return f"{words[0]}, with {_percent(line.evidence / total)} of the round's evidence."


def _score(plan: Plan, finalized: Round, report: Report, line: Line, total: float) -> Iterator[str]:
    payout, score = plan.pay.payout, finalized.scores[line.peer]
    pot = f"It got {_percent(score / (total or 1))} of the round's pot"
    if payout in BY_THE_ROUND and not plan.pay.pool_wei:
        yield "The plan has no pool to pay from."
    elif payout == "progress" and line.evidence:
        halvings = report.progress
        yield f"The round brought {halvings:g} halvings." if halvings else "The loss did not improve measurably."
        if line.evidence > 0 and total / HALVING < halvings - 1e-4:  # The report rounds the progress.
            yield f"With so little evidence in all, only {_percent(total / HALVING / halvings)} of that is paid for."
    elif payout == "fixed-pot":
        yield f"{pot}." if line.evidence > 0 else "The pot goes only to positive evidence."
    elif payout == "reputation":
        yield f"{pot}, by its reputation over the rounds." if score else "Its reputation over the rounds earns nothing."
    elif payout == "negotiated" and score:
        yield f"It bid {line.bid:g}, and was bought at the round's one price for each unit of evidence."
    elif payout == "negotiated":
        dear = f"Its bid of {line.bid:g} was too high for its evidence, given the budget and the other bids."
        yield dear if line.evidence > 0 else "Only positive evidence is bought."
    elif is_reference(payout):
        yield f"The federation's own payout booked a score of {score / HALVING:g}."


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 0.01 else f"{share:.0%}"


def _pay(history: History, finalized: Round, peer: str) -> Iterator[str]:
    score, paid_wei = finalized.scores.get(peer, 0), finalized.paid_wei.get(peer, 0)
    rise = finalized.rises.get(peer, 0)
    if score < 0:
        yield "Its running score fell, and must pass its old high before it is paid again."
    elif rise < score:
        yield f"{'Part' if rise else 'All'} of this score only made up for earlier losses."
    if paid_wei < history.terms.due_wei(rise):
        yield "The pool could not cover the round, and was shared in proportion."

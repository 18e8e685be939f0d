"""The outcome of one round. The leader proposes it, followers check it, and the auditor replays it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..plan import Plan
from . import evidence, vetting
from .agreement import Agreement
from .bounding import clip
from .halvings import halvings
from .inputs import RoundInputs
from .metrics import figures
from .momentum import adam
from .payouts import Merits
from .standing import is_harmful, standings_after
from .state import Memory, Model, State, Update, anchors_after
from .vectors import Vector


@dataclass(frozen=True)
class Share:
    """What one usable update got."""

    evidence: float
    weight: float
    score: float
    harmful: bool


@dataclass(frozen=True)
class Outcome:
    model: Model
    moments: tuple[Vector, ...]
    memory: Memory
    loss: float
    metrics: dict[str, float]
    progress: float
    shares: dict[str, Share]


def settle(plan: Plan, number: int, state: State, updates: Sequence[Update], agree: Agreement) -> Outcome:
    """Aggregate and score the usable updates, in whatever order they came. Too few leave the model as it is."""
    base, memory = state.base, state.memory
    if len(updates) < plan.round.min_peers:
        return Outcome(base, state.moments, memory, _loss(base, agree), _metrics(base, agree), 0.0, {})
    scorer, rule, payout = vetting.parts(plan)

    updates = sorted(updates, key=lambda update: update.peer.lower())
    peers, sizes = [update.peer for update in updates], [float(update.records) for update in updates]
    clipped = clip(updates, base.validation.network.trained, agree)
    readings = evidence.read(state, clipped, agree)
    standings = standings_after(memory, dict(zip(peers, readings, strict=True)))
    inputs = RoundInputs(plan, number, state, agree, updates, clipped, sizes, readings, [standings[p] for p in peers])

    shown = vetting.evidence(inputs, scorer.weigh(inputs))
    favours = vetting.favour(inputs, payout.favour(inputs, shown))
    favoured = [size * favour for size, favour in zip(sizes, favours, strict=True)]
    step = vetting.step(inputs, rule.combine(replace(inputs, sizes=favoured)))
    model, moments = step.model, ()
    if plan.aggregation.optimiser == "adam":
        model, moments = adam(base, model, state.moments, plan.aggregation.lr)

    first_loss = _loss(base, agree) if memory.first_loss is None else memory.first_loss
    best_loss = first_loss if memory.best_loss is None else memory.best_loss
    loss = _loss(model, agree)
    progress = halvings(first_loss, best_loss, loss, agree)
    harmful = [is_harmful(standing) for standing in inputs.standings]
    merits = Merits(shown, shares_of(shown, scorer.convincing), step.weights, harmful, progress)
    booking = vetting.booking(inputs, payout.book(inputs, merits))
    shares = dict(
        zip(peers, map(Share, shown, step.weights, booking.scores, booking.suspended or harmful), strict=True)
    )
    suspended = {peer for peer, share in shares.items() if share.harmful}

    memory = Memory(
        anchors=anchors_after(memory.anchors, number, len(base.vector)),
        first_loss=first_loss,
        best_loss=min(best_loss, loss),
        # A suspended peer that the owner reinstates starts afresh.
        standings={peer: standing for peer, standing in standings.items() if peer not in suspended},
        notes=booking.notes,
    )
    return Outcome(model, moments, memory, loss, _metrics(model, agree), progress, shares)


def shares_of(shown: Sequence[float], convincing: float) -> list[float]:
    total = max(convincing, math.fsum(max(0.0, value) for value in shown)) or math.inf
    return [value / total for value in shown]


def _loss(model: Model, agree: Agreement) -> float:
    return agree.one("the validation loss", model.fit.loss, slack=1e-6)


def _metrics(model: Model, agree: Agreement) -> dict[str, float]:
    found = figures(model.logits, model.validation.y)
    return {name: agree.one(f"the validation {name}", value, slack=doubt) for name, (value, doubt) in found.items()}

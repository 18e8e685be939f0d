"""The outcome of one round. The leader proposes it, followers check it, and the auditor replays it."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..plan import Plan
from . import evidence, progress
from .agreement import Agreement
from .bounding import clip
from .rules import RULES
from .standing import is_harmful, standings_after
from .state import Memory, Model, State, Update, anchors_after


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
    memory: Memory
    loss: float
    accuracy: float
    progress: float
    shares: dict[str, Share]


def settle(plan: Plan, number: int, state: State, updates: Sequence[Update], agree: Agreement) -> Outcome:
    """Aggregate and score the usable updates, in whatever order they came. Too few leave the model as it is."""
    base, memory = state.base, state.memory
    if len(updates) < plan.round.min_peers:
        return Outcome(base, memory, _loss(base, agree), _accuracy(base, agree), 0.0, {})

    updates = sorted(updates, key=lambda update: update.peer.lower())
    peers = [update.peer for update in updates]
    clipped = clip(updates, agree)
    shown = evidence.weigh(state, clipped, agree)
    standings = standings_after(memory, dict(zip(peers, shown, strict=True)))
    step = RULES[plan.aggregation.rule](base, updates, clipped, standings, agree)
    model = step.model

    first_loss = _loss(base, agree) if memory.first_loss is None else memory.first_loss
    best_loss = first_loss if memory.best_loss is None else memory.best_loss
    loss = _loss(model, agree)
    halvings = progress.halvings(first_loss, best_loss, loss, agree)
    harmful = [is_harmful(standings[peer]) for peer in peers]
    shares = dict(zip(peers, map(Share, shown, step.weights, progress.scores(halvings, shown), harmful), strict=True))

    memory = Memory(
        anchors=anchors_after(memory.anchors, number, len(base.weights)),
        first_loss=first_loss,
        best_loss=min(best_loss, loss),
        # A suspended peer that the owner reinstates starts afresh.
        standings={peer: standing for peer, standing in standings.items() if not is_harmful(standing)},
    )
    return Outcome(model, memory, loss, _accuracy(model, agree), halvings, shares)


def _loss(model: Model, agree: Agreement) -> float:
    return agree.one("the validation loss", model.fit.loss, slack=1e-6)


def _accuracy(model: Model, agree: Agreement) -> float:
    accuracy, close = model.validation.accuracy(model.logits)
    return agree.one("the validation accuracy", accuracy, slack=close)

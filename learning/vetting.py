"""Checks what a scorer, rule or payout gave, so that a fault names its class and reaches no report or contract."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..common.code import choose, load
from ..common.errors import BadInput
from ..plan import Plan
from .inputs import RoundInputs, Step
from .payouts import PAYOUTS, Booking, Payout
from .rules import RULES, Rule
from .scorers import SCORERS, Scorer
from .state import Model
from .vectors import norm

MAX_NUMBER = 1e100  # Sums and products of a few of them stay finite.
MAX_TOTAL_SCORE = 9e9  # The contract keeps a peer's sum in billionths, in 64 bits.


def parts(plan: Plan) -> tuple[Scorer, Rule, Payout]:
    """New instances of the plan's. An owner calls this too, since a published plan cannot change its code."""
    return (
        part(plan, plan.aggregation.scorer, SCORERS, Scorer, "weigh"),
        part(plan, plan.aggregation.rule, RULES, Rule, "combine"),
        part(plan, plan.pay.payout, PAYOUTS, Payout, "book"),
    )


def evidence(inputs: RoundInputs, given: Any) -> list[float]:
    return _numbers(inputs, f"the scorer {inputs.plan.aggregation.scorer}", "evidence", given, -MAX_NUMBER)


def favour(inputs: RoundInputs, given: Any) -> list[float]:
    who = f"the payout {inputs.plan.pay.payout}"
    if not any(values := _numbers(inputs, who, "favour", given, 0)):
        raise BadInput(f"{who} favours no update, which leaves the rule nothing to weigh.")
    return values


def step(inputs: RoundInputs, given: Any) -> Step:
    who, base = f"the rule {inputs.plan.aggregation.rule}", inputs.base.vector
    if not isinstance(given, Step):
        raise BadInput(f"{who} should give a Step, such as inputs.average(weights), not {type(given).__name__}.")
    weights = _numbers(inputs, who, "weight", given.weights, 0, 1)
    if abs((total := math.fsum(weights)) - 1) > 1e-4:
        raise BadInput(f"{who} gave weights that add up to {total:g}, not to 1.")
    if not isinstance(given.model, Model):
        raise BadInput(f"{who} should make its model with inputs.base.moved(change).")
    model = given.model.weights
    if (model.shape, model.dtype) != ((len(base),), torch.float32) or not math.isfinite(norm(model)):
        raise BadInput(f"{who} should give a model of {len(base):,} finite float32 values.")
    return Step(given.model, weights)


def booking(inputs: RoundInputs, given: Any) -> Booking:
    who, most = f"the payout {inputs.plan.pay.payout}", MAX_TOTAL_SCORE / inputs.plan.training.rounds
    if not isinstance(given, Booking):
        raise BadInput(f"{who} should give a Booking, not {type(given).__name__}.")
    scores = _numbers(inputs, who, "score", given.scores, -most, most)
    suspended = None if given.suspended is None else _numbers(inputs, who, "suspension", given.suspended, 0, 1)
    if not isinstance(given.notes, Mapping) or not all(isinstance(key, str) for key in given.notes):
        raise BadInput(f"{who} should give its notes as a dict from text to numbers.")
    notes = dict(zip(given.notes, _within(who, "note", given.notes.values(), -MAX_NUMBER, MAX_NUMBER), strict=True))
    return Booking(scores, None if suspended is None else list(map(bool, suspended)), notes)


def part(plan: Plan, name: str, built_in: Mapping[str, Any], kind: type, method: str) -> Any:
    if name not in built_in:
        own = load(name, plan.code)
        if not (isinstance(own, type) and kind in own.__mro__ and getattr(own, method) is not getattr(kind, method)):
            raise BadInput(f"{name} should be a subclass of fedledger.plugins.{kind.__name__} that defines {method}.")
    return choose(name, built_in, plan.code)


def _numbers(inputs: RoundInputs, who: str, what: str, given: Any, low: float, high: float = MAX_NUMBER) -> list[float]:
    values = _within(who, what, given, low, high)
    if len(values) != len(inputs.updates):
        raise BadInput(
            f"{who} should give each of the {len(inputs.updates)} updates its {what}, and gave {len(values)}."
        )
    return values


def _within(who: str, what: str, given: Iterable[Any], low: float, high: float) -> list[float]:
    try:
        values = [float(value) + 0.0 for value in given]  # The sum turns -0 into 0.
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise BadInput(f"{who} should give a plain number for each {what}.") from None
    for value in values:
        if not low <= value <= high:
            raise BadInput(f"{who} gave the {what} {value:g}. It should be a number from {low:g} to {high:g}.")
    return values

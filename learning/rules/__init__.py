"""Aggregation rules: how updates become one step of the model."""

from . import mean, trust
from .rule import Rule, Step

__all__ = ["RULES", "Rule", "Step"]

RULES: dict[str, Rule] = {"trust": trust.combine, "mean": mean.combine}

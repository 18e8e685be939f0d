"""Aggregation rules: how updates become one step of the model."""

from collections.abc import Callable

from .mean import Mean
from .rule import Rule
from .trust import Trust

__all__ = ["RULES", "Rule"]

RULES: dict[str, Callable[[], Rule]] = {"trust": Trust, "mean": Mean}

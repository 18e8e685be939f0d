"""Scorers: how much each update has to show for itself."""

from collections.abc import Callable

from .evidence import Evidence
from .scorer import Scorer

__all__ = ["SCORERS", "Scorer"]

SCORERS: dict[str, Callable[[], Scorer]] = {"evidence": Evidence}

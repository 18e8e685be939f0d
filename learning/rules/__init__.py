"""Aggregation rules: how updates become one step of the model."""

from collections.abc import Callable

from .cosine import Cosine
from .krum import Krum
from .mean import Mean
from .median import Median
from .multi_krum import MultiKrum
from .quality import Quality
from .rule import Rule
from .trimmed_mean import TrimmedMean
from .trust import Trust

__all__ = ["RULES", "Rule"]

RULES: dict[str, Callable[[], Rule]] = {
    "trust": Trust,
    "mean": Mean,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "krum": Krum,
    "multi-krum": MultiKrum,
    "cosine": Cosine,
    "quality": Quality,
}

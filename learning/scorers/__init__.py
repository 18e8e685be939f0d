"""Scorers: how much each update has to show for itself."""

from collections.abc import Callable

from .equal import Equal
from .evidence import Evidence
from .gtg import Gtg
from .leave_one_out import LeaveOneOut
from .scorer import Scorer
from .shapley import Shapley, shapley_values
from .size import Size

__all__ = ["SCORERS", "Scorer", "shapley_values"]

SCORERS: dict[str, Callable[[], Scorer]] = {
    "evidence": Evidence,
    "equal": Equal,
    "size": Size,
    "leave-one-out": LeaveOneOut,
    "shapley": Shapley,
    "gtg": Gtg,
}

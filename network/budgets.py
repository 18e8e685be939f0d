"""Which privacy budget a local peer spends."""

import math
from typing import TYPE_CHECKING

from ..plan import LocalPlan
from ..privacy.budget import Budget
from .home import Home

if TYPE_CHECKING:
    from ..learning.population import Seat


def budget_for(home: Home, plan: LocalPlan, place: int, seat: "Seat") -> Budget:
    """A user's data set has one budget for all runs, as it has in a deployment. Public data starts afresh."""
    own = seat.site is not None and plan.budgets
    path = plan.budgets[seat.site or 0] if own else home.path / "budgets" / f"peer-{place + 1}.sqlite"
    return Budget(path, plan.local.ceiling or math.inf)


def totals(home: Home) -> list[float | None]:
    """The epsilon that each peer's data set has spent in all runs so far. None is for a peer without one of its own."""
    plan = home.manifest.plan
    spent = [Budget(path).spent(plan.privacy.delta) if path.exists() else None for path in plan.budgets]
    return spent + [None] * (len(plan.local.cast) - len(spent))

"""Which privacy budget a local peer spends."""

import math

from ..learning.population import Seat
from ..plan import LocalPlan
from ..privacy.budget import Budget
from .home import Home


def budget_for(home: Home, plan: LocalPlan, place: int, seat: Seat) -> Budget:
    """The built-in tasks are public data, so each run has budgets of its own."""
    return Budget(home.path / "budgets" / f"peer-{place + 1}.sqlite", plan.local.ceiling or math.inf)

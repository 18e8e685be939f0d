"""Whether a peer takes part in a round, with how much of its data, and at what price."""

from .always import Always
from .learner import Learner
from .policy import Decision, Past, Policy, Published, View

__all__ = ["POLICIES", "Always", "Decision", "Past", "Policy", "Published", "View"]

POLICIES: dict[str, type[Policy]] = {"always": Always, "learner": Learner}

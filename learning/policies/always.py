"""The policy `always`: every round, with all records, at the true price."""

from .policy import Decision, Policy, View


class Always(Policy):
    def decide(self, view: View) -> Decision:
        return Decision(bid=view.price(1.0))

"""The policy `learner`: an epsilon-greedy bandit over how much data to use. It knows nothing of the pay rule."""

from .policy import Decision, Policy, View

SHARES = (1.0, 0.5, 0.25)
TRIAL = 2  # Rounds that it takes part in before it judges.
EXPLORE = 0.2
RECENCY = 0.5
MARKUP, RAISE = 1.5, 1.1


class Learner(Policy):
    def decide(self, view: View) -> Decision | None:
        profits: dict[float, float] = {}
        markup = MARKUP
        for past in view.past:
            share = min(SHARES, key=lambda share: abs(share - past.share))
            profits[share] = RECENCY * past.profit + (1 - RECENCY) * profits.get(share, past.profit)
            markup = markup * RAISE if past.profit > 0 else max(1.0, markup / RAISE)
        if len(view.past) < TRIAL:
            share = 1.0
        elif view.random.random() < EXPLORE:
            share = view.random.choice(SHARES)
        elif profits[share := max(profits, key=profits.__getitem__)] <= 0:
            return None
        return Decision(share, markup * view.price(share))

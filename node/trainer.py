"""One peer's training under a plan, and what that costs in privacy."""

from dataclasses import replace

from torch import Tensor

from ..learning.recipe import Recipe
from ..learning.records import Records
from ..learning.training import descend, plain_gradients
from ..learning.weights import Network
from ..plan import Plan
from ..privacy.accountant import calibrate
from ..privacy.budget import Cost
from ..privacy.dpsgd import private_gradients
from ..privacy.randomness import Randomness


def cost_of(plan: Plan, records: Records) -> Cost:
    """What all of a plan's rounds cost a peer with these records."""
    training, privacy = plan.training, plan.privacy
    steps, rate = training.rounds * training.steps, min(1.0, training.batch / len(records))
    mechanism = None if privacy.mode == "off" else calibrate(privacy.epsilon, privacy.delta, rate, steps)
    return Cost(mechanism, steps, privacy.delta)


class Trainer:
    def __init__(self, plan: Plan, network: Network, recipe: Recipe, records: Records) -> None:
        self._plan, self._network, self._recipe = plan, network, recipe
        self.whole = cost_of(plan, records)
        self.each = replace(self.whole, steps=plan.training.steps)
        """One round's cost."""

    def train(self, number: int, base: Tensor, records: Records, randomness: Randomness) -> Tensor:
        """The update for a round. `records` are the peer's, or at most as many made from them."""
        network, training, mechanism = self._network, self._plan.training, self.each.mechanism
        if mechanism is None:
            gradients = plain_gradients(network.module, records, training.batch)
        else:
            gradients = private_gradients(network.module, records.x, records.y, mechanism, randomness)
        return descend(network, base, gradients, training.steps, training.lr)

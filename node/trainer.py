"""One peer's training under a plan, and what that costs in privacy."""

import math
from dataclasses import replace

from torch import Tensor

from ..common.errors import BadInput
from ..learning.modules import isolated
from ..learning.objective import Objective
from ..learning.recipe import Recipe
from ..learning.records import Records, arguments, each, size_of
from ..learning.training import batches_in, descend, descent_for, plain_gradients
from ..learning.weights import Network
from ..plan import Plan
from ..plan.training import MAX_PRIVATE_STEPS, Training
from ..privacy.accountant import calibrate
from ..privacy.budget import Cost
from ..privacy.dpsgd import private_gradients
from ..privacy.randomness import Randomness

OWN_LOOP = 'The task trains with a loop of its own, which cannot promise privacy. Set mode = "off" under [privacy].'
NEAR_BYTES = 2**30  # Records up to this size move to the GPU for the round, and larger ones batch by batch.


def cost_of(plan: Plan, records: Records) -> Cost:
    """What all of a plan's rounds cost a peer with these records. Under privacy it goes by their stated size alone."""
    training, privacy, size = plan.training, plan.privacy, size_of(records)
    if not size:
        raise BadInput("There are no records to train on. Give the peer at least one.")
    if privacy.mode == "off":
        return Cost(None, _steps(training, batches_in(len(records), training.batch)), privacy.delta)
    steps = private_steps(training, size)
    return Cost(calibrate(privacy.epsilon, privacy.delta, min(1.0, training.batch / size), steps), steps, privacy.delta)


def private_steps(training: Training, size: int) -> int:
    """In all rounds, for a peer of this size."""
    if (steps := _steps(training, max(1, size / training.batch))) > MAX_PRIVATE_STEPS:
        raise BadInput(
            f"The plan would take {steps:,} private steps on {size:,} records, and the limit is {MAX_PRIVATE_STEPS:,}. "
            "Under [training], raise batch, or lower epochs or rounds."
        )
    return steps


def _steps(training: Training, epoch: float) -> int:
    return training.rounds * (math.ceil(training.epochs * epoch) if training.epochs else training.steps)


class Trainer:
    def __init__(self, plan: Plan, network: Network, recipe: Recipe, records: Records) -> None:
        if recipe.fit and plan.privacy.mode != "off":
            raise BadInput(OWN_LOOP)
        self._training, self._network, self._recipe = plan.training, network, recipe
        self.whole = cost_of(plan, records)
        self.each = replace(self.whole, steps=self.whole.steps // plan.training.rounds)
        """One round's cost."""

    def train(self, number: int, base: Tensor, records: Records, randomness: Randomness) -> Tensor:
        """The update for a round. `records` are the peer's, or at most as many made from them."""
        network, training, mechanism, steps = self._network, self._training, self.each.mechanism, self.each.steps
        if self._recipe.fit:
            network.load(base)
            with isolated(network.module):
                self._recipe.fit(network.module, records, number)
                return network.weights() - base
        model, x = network.staged(records.x, apart=mechanism is not None)
        if sum(part.nbytes for part in arguments(x)) <= NEAR_BYTES:
            x = each(x, lambda part: part.to(network.place()))
        records, descent = replace(records, x=x), descent_for(training, self._recipe, number)
        objective = Objective(self._recipe.loss, training.precision == "mixed" and network.place().type == "cuda")
        if mechanism is None:
            gradients = plain_gradients(model, records, training.batch, objective)
            return descend(network, base, gradients, steps, training.lr, descent)
        gradients = private_gradients(model, records, mechanism, randomness, training.clip or 1.0, objective, steps)
        change = descend(network, base, gradients, steps, training.lr, replace(descent, statistics=False, clip=None))
        change[network.trained :] = 0  # No noise covers the buffers.
        return change

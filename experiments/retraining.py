"""What a coalition of the honest peers reaches by itself. No rule, scorer or chain has a part in it.

Each round's updates are cut to their median norm and averaged by records, and go through the aggregators' optimiser if
the plan has one. A peer draws the noise that it draws in the federation, so that two coalitions differ by their
members and hardly by luck.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..learning.momentum import adam
from ..learning.policies import Decision
from ..learning.state import Model
from ..learning.tasks.seeding import seeded
from ..learning.validation import Validation
from ..learning.vectors import Vector
from ..node.trainer import Trainer
from ..plan import LocalPlan
from ..privacy.randomness import Randomness
from .inputs import Material, confirm, digest_of


class Retraining:
    def __init__(self, material: Material) -> None:
        self._material, plan = material, material.plan
        self._players = material.players()[: plan.local.peers]
        recipe = material.task.recipe()
        self._trainers = [Trainer(plan, material.network, recipe, player.records) for player in self._players]
        self._opening = cache(lambda place: self._update(place, 1, material.first))  # The same in every coalition.
        self._validation = Validation(material.network, material.test)  # Only to carry the network.
        self.data = material.digest(self._players)

    def names(self) -> dict[str, str]:
        """The cache's key. Training code counts by what it computes, so an edit that changes nothing costs nothing."""
        material, plan = self._material, self._material.plan
        moved = self._stepped(Model(material.first, self._validation), self._opening(0), ())[0].weights
        trials = [moved, self._update(0, plan.training.rounds, moved), json.dumps(material.measure(moved))]
        settings = plan.model_dump_json(include={"training", "privacy"})
        own = plan.code.get(plan.task.name.rpartition(":")[0], "")
        source = Path(__file__).read_text(encoding="utf-8")
        return {
            "honest": self.data,
            "training": digest_of([self.data, settings, str(plan.local.seed), own, source, *trials]),
        }

    def worth(self, members: Sequence[int]) -> dict[str, float]:
        """The final model's figures on the test set."""
        material, moments = self._material, ()
        model = Model(material.first, self._validation)
        sizes = torch.tensor([float(len(self._players[place].records)) for place in members])
        for number in range(1, material.plan.training.rounds + 1) if members else ():
            changes = (self._update(m, number, model.weights) if number > 1 else self._opening(m) for m in members)
            norms = (updates := torch.stack(list(changes))).norm(dim=1)
            cuts = (norms.quantile(0.5) / norms).nan_to_num().clamp(max=1)
            model, moments = self._stepped(model, (cuts * sizes / sizes.sum()) @ updates, moments)
        return material.measure(model.weights)

    def _stepped(self, model: Model, change: Tensor, moments: tuple[Vector, ...]) -> tuple[Model, tuple[Vector, ...]]:
        settings, plain = self._material.plan.aggregation, model.moved(change)
        return adam(model, plain, moments, settings.lr) if settings.optimiser == "adam" else (plain, ())

    def _update(self, place: int, number: int, base: Tensor) -> Tensor:
        player, trainer = self._players[place], self._trainers[place]
        with seeded(hash((self._material.plan.local.seed, place, number))):  # A user's loop may not draw from torch.
            return player.act(
                player.view(number, list),
                Decision(),
                lambda _: base,
                lambda records, key: trainer.train(number, base, records, Randomness(key)),
            ).change


_latest: dict[str, Retraining] = {}


def retrain(plan: LocalPlan, held: Any, inputs: dict[str, Any], members: Sequence[int]) -> dict[str, float]:
    """A worker keeps one population loaded, as its coalitions come one after another."""
    if inputs["training"] not in _latest:
        _latest.clear()
        retraining = Retraining(Material(plan, held))
        confirm(inputs["honest"], retraining.data)
        _latest[inputs["training"]] = retraining
    return _latest[inputs["training"]].worth(members)

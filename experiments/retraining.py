"""What a coalition of the honest peers reaches by itself. No rule, scorer or chain has a part in it.

Each round's updates are cut to their median norm and averaged by records. A peer draws the noise that it draws in the
federation, so that two coalitions differ by their members and hardly by luck.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..learning.policies import Decision
from ..learning.tasks.seeding import seeded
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
        self.data = material.digest(self._players)

    def names(self) -> dict[str, str]:
        """The cache's key. Training code counts by what it computes, so an edit that changes nothing costs nothing."""
        material, plan = self._material, self._material.plan
        moved = material.first + self._opening(0)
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
        weights, sizes = self._material.first, torch.tensor([float(len(self._players[m].records)) for m in members])
        for number in range(1, self._material.plan.training.rounds + 1) if members else ():
            updates = torch.stack(
                [self._update(m, number, weights) if number > 1 else self._opening(m) for m in members]
            )
            norms = updates.norm(dim=1)
            weights = (
                weights + (sizes / sizes.sum() * (norms.quantile(0.5) / norms).nan_to_num().clamp(max=1)) @ updates
            )
        return self._material.measure(weights)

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

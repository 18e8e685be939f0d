"""What a result depends on beside its plan. A result is used again only if all of it is the same."""

import json
import platform
import random
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common import code
from ..common.errors import FedledgerError
from ..learning.digest import digest_of
from ..learning.player import Player, players
from ..learning.records import Records, arguments
from ..learning.tasks import load_task
from ..node.founder import first_network, prepare, resolve
from ..plan import LocalPlan
from .chain import anvil_version

ROOT = Path(__file__).parents[1]
PACKAGES = ("common", "learning", "ledger", "network", "node", "plan", "privacy", "storage")
LIBRARIES = ("fedledger", "torch", "numpy", "pandas")


class Material:
    """A run's task and first model, with every common source of chance seeded, as a user's task may draw on any."""

    def __init__(self, plan: LocalPlan, held: Any) -> None:
        code.adopt(held)
        code.unload()  # What a user's module remembers of another run must not steer this one.
        torch.set_num_threads(1)
        torch.manual_seed(seed := plan.local.seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        self.plan = resolve(plan)
        self.task = load_task(self.plan, seed)
        self.network = first_network(self.plan, self.task)
        self.first = self.network.weights()
        self.test = self.task.test()

    def players(self) -> list[Player]:
        return players(self.plan, self.task, self.network, self.plan.local.seed)

    def digest(self, players: Sequence[Player] | None = None) -> str:
        """Of the first model, the held-out records and the peers' records."""
        chosen = self.players() if players is None else players
        records = [self.test, self.task.validation(), *(player.records for player in chosen)]
        return digest_of([*self.network.module.state_dict().values(), *(part for r in records for part in _parts(r))])

    def measure(self, weights: Tensor) -> dict[str, float]:
        return self.task.metrics(self.network.outputs(weights, self.test.x), self.test.y)


def _parts(records: Records) -> Iterable[Tensor]:
    return (part for value in vars(records).values() if isinstance(value, Tensor | tuple) for part in arguments(value))


def identify(plan: LocalPlan, held: Any, retrain: bool) -> dict[str, Any]:
    """Load all that a run needs, which raises if any of it is bad, and name it."""
    from .retraining import Retraining

    material = Material(plan, held)
    prepare(material.plan, material.task)
    for name in filter(code.is_reference, (plan.aggregation.rule, plan.aggregation.scorer, plan.pay.payout)):
        code.load(name, plan.code)
    found = {"software": software(), "versions": versions(), "data": material.digest()}
    return found | (Retraining(material).names() if retrain else {})


def confirm(expected: str, found: str) -> None:
    if expected != found:
        raise FedledgerError(
            "the data or the software is not what it was when the sweep began. Either it has changed, or it differs "
            "between machines, or the task draws its data by a chance that the seed does not govern."
        )


@cache
def versions() -> dict[str, str]:
    return {
        "python": platform.python_version(),
        **{name: version(name) for name in LIBRARIES},
        "anvil": anvil_version(),
    }


@cache
def software() -> str:
    """A version number misses the edits to a checkout."""
    own = [Path(__file__).with_name(name) for name in ("cell.py", "chain.py", "inputs.py")]
    below = sorted(path for name in PACKAGES for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".json"))
    return digest_of([json.dumps(versions()), *(path.read_text(encoding="utf-8") for path in own + below)])

"""What the examples share: each peer alone, the federation with DP and without, and all data pooled."""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import fedledger

CHECKS = 40  # How often a baseline is tried on the validation set.
PRIVATE, PLAIN = "federation at epsilon 4", "federation without DP"


@dataclass(frozen=True)
class Example:
    task: fedledger.Task | dict[str, Any]
    """A task, or the keys of `[task]` for a table."""
    peers: list[Path]
    validation: Path
    test: Path
    metrics: list[str]
    """The first is the one that counts."""
    private: dict[str, Any] = field(default_factory=dict)
    """The keys of `[training]` with DP."""
    plain: dict[str, Any] = field(default_factory=dict)
    faulty: Path | None = None
    """A peer that the baselines leave out. The federation is not told of it."""


def federate(example: Example, home: Path, training: dict[str, Any], privacy: dict[str, Any], seed: int) -> Any:
    plan = {"training": training, "privacy": privacy, "local": {"data": example.peers, "seed": seed}}
    if isinstance(example.task, dict):
        result = fedledger.run(home=home, task=example.task, **plan)
    else:
        result = fedledger.run(example.task, home=home, **plan)
    if result.stopped:
        sys.exit(f"error: the federation ended early: {result.stopped}")
    return result


class Baselines:
    """Training in one place, without DP, from the federation's first model and with its loss and optimiser."""

    def __init__(self, example: Example, first: fedledger.Model) -> None:
        self.task, self.training, self.metric = first.task, first.card.plan.training, example.metrics[0]
        layers = list(first.module.children())  # Every example's model is an nn.Sequential.
        frozen = list(takewhile(lambda layer: not any(weight.requires_grad for weight in layer.parameters()), layers))
        self.head, self.data = nn.Sequential(*layers[len(frozen) :]), {}
        for path in (*example.peers, example.validation, example.test):
            records = self.task.read(path)
            self.data[path] = torch.cat([nn.Sequential(*frozen)(x) for x in records.x.split(256)]), records.y
        self.validation, self.test = self.data[example.validation], self.data[example.test]

    def train(self, peers: Sequence[Path]) -> dict[str, float]:
        """The test metrics after all the steps that these peers take in the federation, or twice those of one."""
        x, y = (torch.cat(parts) for parts in zip(*(self.data[path] for path in peers), strict=True))
        model, training, loss = deepcopy(self.head), self.training, self.task.recipe().loss
        steps, kept = max(2, len(peers)) * training.rounds * training.steps, []
        optimiser = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[training.optimiser](
            model.parameters(), training.lr
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for step in range(steps):
            rows = torch.randint(len(y), [training.batch]) if len(y) > training.batch else slice(None)
            optimiser.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimiser.step()
            schedule.step()
            if (steps - 1 - step) % max(1, steps // CHECKS) == 0:
                kept.append(deepcopy(model).requires_grad_(False))
        # A small validation set can stop too soon, so a baseline gets the better of the two.
        stopped = max(kept, key=lambda model: self.merit(model, *self.validation))
        best = max(stopped, kept[-1], key=lambda model: self.merit(model, *self.test))
        return self.task.metrics(best(self.test[0]), self.test[1])

    def merit(self, model: nn.Module, x: Tensor, y: Tensor) -> tuple[float, float]:
        outputs = model(x)
        value = self.task.metrics(outputs, y)[self.metric]
        return -value if y.is_floating_point() else value, -float(self.task.recipe().loss(outputs, y))


def compare(example: Example, folder: Path, seed: int, rounds: int | None) -> dict[str, Any]:
    short = {"rounds": rounds} if rounds else {}
    runs = {
        PRIVATE: federate(example, folder / "private", example.private | short, {"epsilon": 4}, seed),
        PLAIN: federate(example, folder / "plain", example.plain | short, {"mode": "off"}, seed),
    }
    print("training each peer alone, and all data pooled", file=sys.stderr)
    torch.manual_seed(seed)
    baselines = Baselines(example, fedledger.load_model(home=runs[PLAIN].home, round=0))
    sizes = {path: peer.records for path, peer in zip(example.peers, runs[PLAIN].peers, strict=True)}
    alone = {path: baselines.train([path]) for path in example.peers if path != example.faulty}
    found = {
        "smallest peer alone": alone[min(alone, key=sizes.__getitem__)],
        "average peer alone": {name: mean(one[name] for one in alone.values()) for name in example.metrics},
        **{name: run.metrics for name, run in runs.items()},
        "pooled": baselines.train(list(alone)),
    }
    if example.faulty:
        found["pooled with the faulty peer"] = baselines.train(example.peers)

    smallest, average, private, plain, pooled, *_ = (row[example.metrics[0]] for row in found.values())
    sign = -1 if baselines.test[1].is_floating_point() else 1
    shares = {name: shares_in(run) for name, run in runs.items()}
    return {
        "metrics": {row: {name: metrics[name] for name in example.metrics} for row, metrics in found.items()},
        "gap_closed": (plain - average) / (pooled - average) if sign * (pooled - average) > 0 else None,
        "gain_for_smallest": sign * (private - smallest),
        "peers": {
            path.stem: {"records": sizes[path], **{name: shares[name][place] for name in runs}}
            for place, path in enumerate(example.peers)
        },
    }


def shares_in(run: Any) -> list[dict[str, float]]:
    """From the ledger: in how many rounds each peer's update was used, and its pay in ether."""
    with fedledger.open_ledger(run.home) as ledger:
        used = [sum(bool(entry.weight) for entry in ledger.peer(peer.name).rounds) for peer in run.peers]
    return [{"used": n, "rounds": len(run.rounds), "earned": p.earned} for n, p in zip(used, run.peers, strict=True)]


def show(report: dict[str, Any]) -> None:
    names = list(report["metrics"]["pooled"])
    metrics, peers = Table("on the test data", *names, box=None), Table("peer", "records", PRIVATE, PLAIN, box=None)
    for row, values in report["metrics"].items():
        metrics.add_row(row, *(f"{value:.3f}" for value in values.values()))
    for name, peer in report["peers"].items():
        shares = ("{used}/{rounds} used, {earned:.3f} ether".format(**peer[run]) for run in (PRIVATE, PLAIN))
        peers.add_row(name, f"{peer['records']:,}", *shares)
    Console().print(peers, "", metrics, "")
    if (closed := report["gap_closed"]) is None:
        print(f"Pooling is no better in {names[0]} than the average peer alone, so there is no gap to close.")
    else:
        print(
            f"Without DP, the federation closes {closed:.0%} of the gap in {names[0]} from the average peer to pooled."
        )
    print(
        f"At epsilon 4, it {'beats' if report['gain_for_smallest'] > 0 else 'does not beat'} the smallest peer alone."
    )


def main(make: Callable[[Path, int], Example]) -> None:
    """`make(folder, seed)` writes an example's data."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--seed", type=int, default=0, help="for the data and the first model, never for the noise")
    parser.add_argument("--rounds", type=int, help="in place of the example's own number")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder in which the data and the runs stay")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args()
    if options.seed < 0 or (options.rounds is not None and options.rounds < 1):
        parser.error("--seed counts from 0, and --rounds from 1")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_DATA_HOME"] = scratch  # These runs' privacy budgets stay apart from those of real data.
        folder = (options.keep or Path(scratch, "example")).absolute()
        try:
            folder.mkdir(parents=True)
            torch.manual_seed(options.seed)
            report = compare(make(folder, options.seed), folder, options.seed, options.rounds)
        except (fedledger.FedledgerError, FileExistsError) as error:
            parser.exit(2 if isinstance(error, fedledger.BadInput | FileExistsError) else 1, f"error: {error}\n")
    if options.json:
        print(json.dumps(report))
    else:
        show(report)

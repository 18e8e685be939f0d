"""`fedledger new`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from ..common.errors import BadInput
from .options import JsonOption
from .output import print_json, printable
from .run import command

PLAN = """\
[task]
name = "task.py:make_task"

[training]
rounds = 10

[privacy]
mode = "record"  # or "off"
epsilon = 4.0

[local]
peers = 4        # or a file or folder for each, which is site.path: data = ["a.npz", "b.npz"]
"""

TASK = '''\
"""Your model and your data. As it stands, it learns scikit-learn's handwritten digits."""

import numpy as np
from torch import nn

import fedledger


def model():
    return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))


def digits(rows):
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))[rows]
    return x[order] / 8 - 0.6, y[order]  # (x, y), (x1, x2, y), or any Dataset


def data(site):
    """One peer's records: its own file, or without one a share of the digits."""
    if site.path:
        return np.load(site.path)["x"], np.load(site.path)["y"]
    return digits(slice(600 + site.index, None, site.count))


def make_task():
    return fedledger.Task(
        model=model,
        data=data,
        validation=lambda: digits(slice(0, 300)),  # The owner's, which updates are scored on.
        test=lambda: digits(slice(300, 600)),  # This and the rest are optional.
        loss=nn.CrossEntropyLoss(),
        metrics={"top2": lambda outputs, y: (outputs.topk(2).indices == y[:, None]).any(1).float().mean()},
    )
'''


def new(folder: Annotated[Path, Argument(metavar="DIR")], json: JsonOption = False) -> None:
    """Write a plan and a task.py to start from."""
    files = {folder / "federation.toml": PLAN, folder / "task.py": TASK}
    if taken := [str(path) for path in files if path.exists() or path.is_symlink()]:
        raise BadInput(f"{' and '.join(taken)} would be overwritten. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            with path.open("x") as file:
                file.write(text)
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}.") from None
    plan, task = map(str, files)
    if json:
        return print_json({"plan": plan, "task": task})
    return print(printable(f"Wrote {plan} and {task}. Next:"), printable(f"  {command('run', plan)}"), sep="\n")

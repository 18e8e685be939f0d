"""Scoring on tables, at default settings: four sites, one with ten times their records, a noise sender and a flipper.

python benchmarks/tables.py FOLDER
"""

import sys
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from sklearn import datasets

import fedledger

SEEDS = range(101, 111)
# Each case's validation rows, and a small site's.
CASES = {
    "breast cancer": (100, 33),
    "diabetes": (100, 24),
    "classes, 100": (100, 200),
    "classes, 2,000": (2000, 200),
    "numbers, 100": (100, 200),
    "numbers, 2,000": (2000, 200),
    "2.5% positives, 2,000": (2000, 500),
}
PLAN = """[task]
name = "table"
label = "target"
[local]
behaviours = { noise = 1, flip-labels = 1 }
[sweep]
"privacy.mode" = ["record", "off"]
[sweep.cases]
"""


def table(case: str, rows: int, seed: int) -> pd.DataFrame:
    """Two that scikit-learn carries. The others are generated: twelve numbers, one of them skewed, and a category."""
    if load := {"breast cancer": datasets.load_breast_cancer, "diabetes": datasets.load_diabetes}.get(case):
        return cast(Any, load(as_frame=True)).frame.sample(rows, random_state=seed)
    rng = np.random.default_rng(seed)
    x, group = rng.normal(size=(rows, 12)), rng.choice(list("abcde"), rows, p=[0.4, 0.3, 0.15, 0.1, 0.05])
    x[:, 1] += 0.5 * x[:, 2]
    signal = 1.3 * x @ [1, -1, 0.7, 0.5, 0.3, 0.3, 0, 0, 0, 0, 0, 0.5] + (group == "b")
    x[:, 11] = np.exp(x[:, 11])
    if case.startswith("numbers"):
        target = signal + 2 * rng.normal(size=rows)
    else:
        target = (signal + rng.logistic(size=rows) > (6 if "positives" in case else 0.5)).astype(int)
    return pd.DataFrame(x).add_prefix("x").assign(group=group, target=target).round(4)


def write(seed: int, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    plan = PLAN
    for number, (case, (held, small)) in enumerate(CASES.items()):
        rows, names = table(case, held + 14 * small, seed), [f"{number}-{part}.csv" for part in range(6)]
        cuts = [0, *(held + sites * small for sites in (0, 1, 2, 3, 4, 14))]
        for name, (start, end) in zip(names, pairwise(cuts), strict=True):
            rows.iloc[start:end].to_csv(folder / name, index=False)
        plan += f'"{case}" = {{ task.validation = "{names[0]}", local.data = {names[1:]} }}\n'
    (folder / "plan.toml").write_text(plan)
    return folder / "plan.toml"


def figures(peers: Any, rounds: Any) -> dict[str, float]:
    """Of one run. Its sites come first, and the large one is the last of them."""
    *small, large, noise, flipper = peers["earned"]
    mean = np.mean([*small, large])
    weights = rounds["weight"] * rounds.groupby("round")["records"].transform("sum") / rounds["records"]
    return {
        "sites unpaid": float(np.mean([pay == 0 for pay in [*small, large]])),
        "left out": (weights[rounds["behaviour"] == "honest"] < 0.1).mean(),
        "large earns most": float(large > max(small)),
        "noise": noise / mean,
        "flipper": flipper / mean,
    }


def main() -> None:
    rows = []
    for seed in SEEDS:
        folder = Path(sys.argv[1]) / str(seed)
        results: Any = fedledger.run_experiment(
            write(seed, folder), folder / "out", overrides=[f"sweep.seeds=[{seed}]"]
        )
        if len(results.failures):
            print(results.failures.to_string(), file=sys.stderr)
        for (cell, case, mode), peers in results.peers.groupby(["cell", "case", "privacy.mode"]):
            rounds = results.peer_rounds[results.peer_rounds["cell"] == cell]
            rows.append({"case": case, "privacy": mode} | figures(peers, rounds))
    print(pd.DataFrame(rows).pivot_table(index=["case", "privacy"]).to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()

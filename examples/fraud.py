"""Six banks learn to catch card fraud, which is 1% of their payments, at a fixed rate of false alarms.

The data is generated. There are four kinds of fraud, and each bank meets its own mix of them.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from compare import Example, main

PAYMENTS = [20_000, 12_000, 8_000, 5_000, 3_000, 2_000]
VALIDATION, TEST = 8_000, 200_000
FRAUD = 0.01
NUMBERS = ["log amount", "log km from home", "payments in the hour", "log days on device", "log days at payee", "night"]
# How many standard deviations each kind lies from an honest payment, and the merchants that it favours.
KINDS = {
    "honest": ([0, 0, 0, 0, 0, 0], []),
    "stolen card": ([1.5, 2.5, 1, 0, 0, 0.5], [0, 1]),
    "card testing": ([-0.5, 0, 3, -1, 0, 1], [2, 3]),
    "account takeover": ([1, 0.5, 0, -2.5, -1, 1.5], [4, 5]),
    "scam": ([2, 0, 0, 0, -2.5, 0], [6, 7]),
}
MERCHANTS = [
    *("electronics", "jewellery", "games", "charity", "gift cards", "travel", "crypto", "transfer", "groceries"),
    *("fuel", "restaurant", "pharmacy", "clothes", "books", "transport", "utilities", "furniture", "sport"),
]


def payments(random: np.random.Generator, count: int, mix: np.ndarray) -> pd.DataFrame:
    kind = random.choice(len(KINDS), count, p=[1 - FRAUD, *(FRAUD * mix)])
    shifts = np.array([shift for shift, _ in KINDS.values()])
    table = pd.DataFrame((shifts[kind] + random.normal(size=(count, len(NUMBERS)))).round(2), columns=NUMBERS)
    merchant = random.integers(len(MERCHANTS), size=count)
    for number, (_, favoured) in enumerate(KINDS.values()):
        if favoured:
            rows = (kind == number) & (random.random(count) < 0.6)
            merchant[rows] = random.choice(favoured, rows.sum())
    online = random.random(count) < np.where(kind > 1, 0.85, 0.35)
    return table.assign(merchant=np.array(MERCHANTS)[merchant], online=online, fraud=kind > 0)


def make(folder: Path, seed: int) -> Example:
    random = np.random.default_rng(seed)
    peers = [folder / f"bank-{number}.csv" for number, _ in enumerate(PAYMENTS, 1)]
    mixes = random.dirichlet(np.ones(len(KINDS) - 1), len(peers))
    for path, count, mix in zip(peers, PAYMENTS, mixes, strict=True):
        payments(random, count, mix).to_csv(path, index=False)
    validation, test = folder / "validation.csv", folder / "test.csv"
    for path, count in (validation, VALIDATION), (test, TEST):
        payments(random, count, np.average(mixes, axis=0, weights=PAYMENTS)).to_csv(path, index=False)

    task = {"name": "table", "label": "fraud", "validation": validation, "test": test}
    plain = {"rounds": 20, "steps": 10, "batch": 1024, "lr": 1.0, "schedule": "cosine"}
    return Example(task, peers, validation, test, ["recall_at_1pct", "auc"], plain=plain)


if __name__ == "__main__":
    main(make)

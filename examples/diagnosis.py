"""A large hospital and four small clinics learn to diagnose breast cancer, each from its own spreadsheet.

The data is real: Breast Cancer Wisconsin (Diagnostic), by Wolberg, Street and Mangasarian, as scikit-learn carries it.
It comes from one hospital, and is dealt to the sites at random.
"""

from pathlib import Path
from typing import Any

from compare import Example, main
from sklearn.datasets import load_breast_cancer

PEERS = {"hospital": 240, "clinic-1": 30, "clinic-2": 20, "clinic-3": 15, "clinic-4": 10}
ROWS = PEERS | {"validation": 80, "test": 174}


def make(folder: Path, seed: int) -> Example:
    cancer: Any = load_breast_cancer(as_frame=True)
    table = cancer.data.assign(diagnosis=cancer.target_names[cancer.target]).sample(frac=1, random_state=seed)
    for name, rows in ROWS.items():
        table[:rows].to_csv(folder / f"{name}.csv", index=False)
        table = table[rows:]

    *peers, validation, test = (folder / f"{name}.csv" for name in ROWS)
    task = {"name": "table", "label": "diagnosis", "positive": "malignant", "validation": validation, "test": test}
    return Example(task, peers, validation, test, metrics=["auc", "accuracy", "recall"])


if __name__ == "__main__":
    main(make)

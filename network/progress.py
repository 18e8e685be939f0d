"""A run's progress on stderr."""

import sys
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..common.text import printable

if TYPE_CHECKING:
    from ..node.documents import Report

_WORDS = {"auc": "AUC", "f1": "F1", "mae": "MAE", "rmse": "RMSE", "recall_at_1pct": "recall at 1% false alarms"}


class Progress:
    def say(self, message: str) -> None:
        print(printable(message), file=sys.stderr, flush=True)

    def round_done(self, report: "Report", rounds: int, elapsed_s: float) -> None:
        counts = Counter(line.verdict for line in report.lines)
        updates = ", ".join(f"{count} {verdict}" for verdict, count in counts.items()) or "none"
        brief = {name: value for name, value in report.metrics.items() if name not in ("recall", "recall_at_1pct")}
        metrics = f"validation {in_words(brief)}, loss {report.loss:.3f}"
        self.say(
            f"round {report.round:>{len(str(rounds))}}/{rounds} at {elapsed_s:.1f} s: {metrics}, updates: {updates}"
        )


def in_words(metrics: Mapping[str, float | None]) -> str:
    return ", ".join(
        f"{_WORDS.get(name, name)} {'-' if value is None else format(value, '.1%' if name == 'accuracy' else '.4g')}"
        for name, value in metrics.items()
    )

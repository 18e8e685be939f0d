"""Kills the leader of a real run at random moments, and prints how long it takes until another leads.

.venv/bin/python benchmarks/failover.py [KILLS]
"""

import random
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from driver import Run

from fedledger.network.roster import living

MEDIAN_S, WORST_S = 1.0, 1.8


def failover_s(run: Run) -> float:
    def leader(other_than: int = 0) -> int | None:
        return next((card.pid for card in living(run.home) if card.leading and card.pid != other_than), None)

    run.until("all replicas were up", lambda: len(run.find("aggregator")) == 3)
    number = run.finalized() + 2
    run.until(f"round {number}", lambda: run.finalized() >= number)
    time.sleep(random.random())
    pid = run.until("there was a leader", leader)
    (victim,) = (process for process in run.find("aggregator") if process.pid == pid)
    killed = time.perf_counter()
    victim.kill()
    run.until("there was a new leader", lambda: leader(other_than=pid))
    return time.perf_counter() - killed


def main(kills: int) -> None:
    with tempfile.TemporaryDirectory() as folder, closing(Run(Path(folder), min(10_000, 50 * kills))) as run:
        times = [failover_s(run) for _ in range(kills)]
    print(f"a new leader after {kills} kills: median {median(times):.2f} s, worst {max(times):.2f} s")
    if median(times) > MEDIAN_S or max(times) > WORST_S:
        sys.exit(f"the targets are {MEDIAN_S} s and {WORST_S} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 30)

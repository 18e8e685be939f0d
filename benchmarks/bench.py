"""Alternates fedledger and Flower on the same work, and prints medians and ratios. `make bench` runs it."""

import argparse
import sys
from pathlib import Path
from statistics import median

from timing import RUN, timed

HERE = Path(__file__).parent
PLAN = HERE.parent / "examples" / "fashion-mnist.toml"
WORKLOADS = {  # Our settings, and Flower's.
    "mlp": ("", ""),
    "plain": ("privacy.mode=off training.steps=91 training.batch=64 training.lr=0.1", "--privacy none"),
    "cnn": ("task.model=cnn", "--model cnn"),
    "many": ("local.peers=100 training.rounds=10", "--peers 100 --rounds 10"),
}
FIGURES = {
    "first_round_done_s": "first round done, s",
    "round_s": "a round, s",
    "total_s": "whole run, s",
    "exit_s": "until it exits, s",
    "peak_gib": "peak memory, GiB",
    "accuracy": "test accuracy",
}


def compare(name: str, runs: int, python: str) -> None:
    settings, options = (words.split() for words in WORKLOADS[name])
    ours = [*RUN, PLAN, *(word for setting in settings for word in ("--set", setting))]
    pairs = []
    for number in range(1, runs + 1):
        print(f"{name}: pair {number} of {runs}", file=sys.stderr, flush=True)
        pairs.append((timed(ours), timed([HERE / "flower" / "run", python, *options])))
    print(f"\n{name:20}{'fedledger':>10}{'Flower':>10}  Flower over fedledger (each pair)")
    for key, words in FIGURES.items():
        own, other = (median(pair[side][key] for pair in pairs) for side in (0, 1))
        each = " ".join(f"{theirs[key] / mine[key]:.2f}" for mine, theirs in pairs)
        print(f"{words:20}{own:10.4g}{other:10.4g}  {other / own:.2f} ({each})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--runs", type=int, default=3, help="of each system, on each workload")
    parser.add_argument("--flower", required=True, metavar="PYTHON", help="of an environment with Flower")
    given = parser.parse_args()
    if given.runs < 1 or set(given.workloads) - WORKLOADS.keys():
        parser.error(f"--runs starts at 1, and the workloads are {', '.join(WORKLOADS)}")
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        parser.error("Flower's side needs the data from `sudo apt-get install dataset-fashion-mnist iproute2`")
    timed([*RUN, PLAN, "--set", "training.rounds=1"])  # Fetches the programs, and compiles the modules.
    for name in given.workloads or WORKLOADS:
        compare(name, given.runs, given.flower)


if __name__ == "__main__":
    main()

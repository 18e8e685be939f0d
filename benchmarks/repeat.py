"""Repeats `fedledger run`, and prints its times, memory, accuracy, gas and pay.

.venv/bin/python benchmarks/repeat.py RUNS [the arguments of `fedledger run`]
"""

import sys
from collections import defaultdict
from statistics import mean, median

from timing import RUN, timed


def main(runs: int, arguments: list[str]) -> None:
    results = [timed([*RUN, *arguments]) for _ in range(runs)]
    for name in "accuracy", "first_round_done_s", "round_s", "total_s", "exit_s", "peak_gib":
        values = [result[name] for result in results]
        print(f"{name}: median {median(values):.4g}, from {min(values):.4g} to {max(values):.4g}")
    print(f"gas of a round: at most {max(each['gas'] for result in results for each in result['rounds']):,}")

    pay, peers = defaultdict(list), [peer for result in results for peer in result["peers"]]
    for result in results:
        honest = mean(peer["earned"] for peer in result["peers"] if peer["behaviour"] == "honest")
        for peer in result["peers"]:
            pay[peer["behaviour"]].append(peer["earned"] / honest)
    for behaviour, shares in pay.items():
        penalised = sum(peer["behaviour"] == behaviour and peer["status"] != "active" for peer in peers)
        spread = f"mean {mean(shares):.4f}, from {min(shares):.3f} to {max(shares):.3f}"
        print(f"{behaviour}: pay over the honest mean: {spread}; {penalised} of {len(shares)} slashed or suspended")
    print(f"epsilon: at most {max(peer['epsilon'] or 0 for peer in peers)}")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

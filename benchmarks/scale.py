"""Real local runs with many peers, a large model or many rounds. Each case prints its figures, and fails on a miss.

.venv/bin/python benchmarks/scale.py peers [COUNT ...]
.venv/bin/python benchmarks/scale.py model [--rounds N] [--peers N] [--millions N]
.venv/bin/python benchmarks/scale.py rounds [--rounds N]

Memory is read from /proc, so it needs Linux.
"""

import argparse
import json
import math
import os
import re
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from driver import Run

from fedledger.ledger.rpc import Rpc
from fedledger.network.services import reopen

MIB = 2**20
MAX_GROWTH = 1.5
MAX_GAS = 15_000_000
MAX_MODELS = 10
MAX_BACK_S = 10
SPARE_ROUNDS = 40  # For the kills to fall in.

PEERS = "task.name=fashion-mnist", "local.behaviours={}", "local.records=58"  # All that 1,000 peers can each be dealt.
TASK = """
import torch, fedledger
from torch import nn

def records(seed, count):
    x = torch.randn(count, 64, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :4].argmax(1)

def model():
    return nn.Sequential(nn.Linear(64, {0}), nn.ReLU(), nn.Linear({0}, {0}), nn.ReLU(), nn.Linear({0}, 4))

def make_task():
    return fedledger.Task(model=model, data=lambda site: records(site.index, 32), validation=records(9999, 200))
"""

Check = tuple[bool, str]


@contextmanager
def started(rounds: int, *settings: str) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="fedledger-scale-") as folder:
        os.environ.update(XDG_DATA_HOME=folder, XDG_STATE_HOME=folder)  # The user's own budgets are left alone.
        with closing(Run(Path(folder), rounds, *settings)) as run:
            yield run


def finish(run: Run, each_time: Callable[[], object] = lambda: None) -> dict[str, Any]:
    run.until("its end", lambda: (each_time(), run.process.poll() == 0)[1], 0.25, math.inf)
    return json.loads((run.home.path / "result.json").read_bytes())


def memory(run: Run, measure: str = "rss") -> Counter[str]:
    """Of each kind of process, in MiB."""
    sizes: Counter[str] = Counter()
    for kind, process in run.processes():
        with suppress(psutil.Error):
            sizes[kind] += getattr(process.memory_full_info(), measure) // MIB
    return sizes


def peers(counts: list[int]) -> Iterator[Check]:
    """The same work for each peer. Time and gas are set against those of the first count."""
    first = None
    for count in counts:
        with started(rounds := 3, *PEERS, f"local.peers={count}") as run:
            run.until("round 2", lambda: run.finalized() >= 1, 0.25, math.inf)
            pss = memory(run, "pss").total()
            result = finish(run)
            with reopen(run.home, ipfs=False) as (url, address, _):
                logs = (rpc := Rpc(url)).call("eth_getLogs", {"address": address, "fromBlock": "0x0"})
                receipts = rpc.call_each("eth_getTransactionReceipt", list({log["transactionHash"] for log in logs}))
        largest = max(int(receipt["gasUsed"], 16) for receipt in receipts)
        updates, gas = (sum(each[key] for each in result["rounds"]) for key in ("updates", "gas"))
        figures = result["round_s"] / count, result["total_s"] / updates, gas / updates
        first = first or figures
        ratios = [figure / base for figure, base in zip(figures, first, strict=True)]
        yield (
            updates == rounds * count and max(ratios) <= MAX_GROWTH and largest <= MAX_GAS,
            f"{count:,} peers, {updates:,} updates in {result['total_s']:.1f} s. For each peer and round: "
            f"{1000 * figures[0]:.1f} ms ({ratios[0]:.2f}x), {1000 * figures[1]:.1f} ms with the start and the end "
            f"({ratios[1]:.2f}x), {figures[2]:,.0f} gas ({ratios[2]:.2f}x). The largest transaction: {largest:,} gas. "
            f"PSS in round 2: {pss:,} MiB",
        )


def replica_peak(width: int, rounds: int, peers: int) -> tuple[int, dict[str, Any]]:
    """The most bytes that any replica had resident, and the run's result."""
    peaks = [0]

    def note() -> None:
        with suppress(psutil.Error, OSError):
            for replica in run.find("aggregator"):
                status = Path(f"/proc/{replica.pid}/status").read_text()
                peaks.extend(1024 * int(size) for size in re.findall(r"VmHWM:\s+(\d+)", status))

    with tempfile.TemporaryDirectory() as folder:
        (task := Path(folder, "task.py")).write_text(TASK.format(width))
        settings = f"task.name={task}:make_task", "local.behaviours={}", f"local.peers={peers}", "training.steps=1"
        with started(rounds, *settings, "training.lr=0.01") as run:
            result = finish(run, note)
    return max(peaks), result


def model(rounds: int, peers: int, millions: float) -> Iterator[Check]:
    """A replica's idle size is its peak in the same task with 16 units to a layer."""
    width = math.ceil(math.sqrt(millions * 1e6))
    weights = width * width + 70 * width + 4
    idle, _ = replica_peak(16, 10, 2)
    peak, result = replica_peak(width, rounds, peers)
    sizes, updates = (peak - idle) / (4 * weights), sum(each["updates"] for each in result["rounds"])
    yield (
        idle > 0 and sizes < MAX_MODELS and updates == rounds * peers,
        f"{weights:,} weights, {peers} peers, {updates} updates in {rounds} rounds and {result['total_s']:.0f} s. "
        f"A replica's peak: {peak // MIB:,} MiB, which is {sizes:.1f} model sizes above its idle {idle // MIB} MiB",
    )


def rounds(rounds: int) -> Iterator[Check]:
    """The default run: its second tenth against its last, and then three kills."""
    with started(rounds + SPARE_ROUNDS) as run:

        def reach(number: int, pause_s: float = 0.05) -> float:
            run.until(f"round {number}", lambda: run.finalized() >= number, pause_s, math.inf)
            return time.perf_counter()

        def stretch(last: int) -> tuple[float, Counter[str]]:
            began = reach(last - rounds // 10)
            return (reach(last) - began) / (rounds // 10), memory(run)

        (early_s, early), (late_s, late) = stretch(rounds // 5), stretch(rounds)
        yield late_s <= MAX_GROWTH * early_s, f"a round: {1000 * early_s:.0f} ms early, {1000 * late_s:.0f} ms late"
        for kind in early:
            yield (
                late[kind] <= MAX_GROWTH * early[kind] + 1,
                f"RSS of {kind}: {early[kind]} MiB early, {late[kind]} MiB late",
            )
        # One replica's death stops nothing, so two go. No round ends until one of them is back.
        kills = ("two replicas", "aggregator", 2), ("a process of peers", "peer", 1), ("the command", "command", 1)
        for what, kind, count in kills:
            for victim in run.find(kind)[:count]:
                victim.kill()
            killed, number = time.perf_counter(), run.finalized() + 2
            if kind == "command":
                run.process.wait()
                run.start()
            back_s = reach(number, 0.01) - killed
            yield back_s <= MAX_BACK_S, f"two more rounds are done {back_s:.1f} s after the kill of {what}"
        result = finish(run)
        yield len(result["rounds"]) == rounds + SPARE_ROUNDS, f"{len(result['rounds']):,} rounds are finalized"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    cases = parser.add_subparsers(dest="case", required=True)
    cases.add_parser("peers").add_argument("counts", type=int, nargs="*", default=[100, 200, 1000])
    large = cases.add_parser("model")
    for name, kind, default in ("rounds", int, 3), ("peers", int, 10), ("millions", float, 25):
        large.add_argument(f"--{name}", type=kind, default=default)
    cases.add_parser("rounds").add_argument("--rounds", type=int, default=2000)
    arguments, missed = vars(parser.parse_args()), False
    for ok, figures in {"peers": peers, "model": model, "rounds": rounds}[arguments.pop("case")](**arguments):
        print("ok    " if ok else "MISSED", figures, flush=True)
        missed |= not ok
    sys.exit(missed)

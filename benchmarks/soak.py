"""A long run under random `kill -9`, and a check that nothing was lost.

.venv/bin/python benchmarks/soak.py [--seed N] [--rounds N] [--kills N]

The seed fixes what is killed, in which round and how long into it. The noise and the system's timing stay random.
"""

import argparse
import json
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path

import psutil
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from driver import PROGRAM, Run

from fedledger.ledger import abi
from fedledger.ledger.contract import Contract
from fedledger.ledger.history import History
from fedledger.ledger.rpc import Rpc
from fedledger.network.home import Home
from fedledger.network.services import reopen

# The fork server comes back only when it is needed, so the kill of an aggregator follows its own.
DECK = [["aggregator"], ["peer"], ["peer"], ["anvil"], ["kubo"], ["command"], ["fork server", "aggregator"]]
MIB = 2**20
MAX_MEMORY_BYTES = 2048 * MIB
MAX_GROWTH = 1.5  # Of the peak memory, from the first half of the run to the second.
MAX_JOURNAL_BYTES = MIB // 2

Check = tuple[bool, str]


def deal(rng: random.Random) -> Iterator[str]:
    while True:
        yield from chain.from_iterable(rng.sample(DECK, len(DECK)))


def strike(run: Run, rng: random.Random, kind: str, number: int) -> None:
    """Kill one process some time after a round. The longer waits land in the recovery from the kill before."""
    delay_s, choice = rng.uniform(0, rng.choice([0.2, 0.2, 5])), rng.random()
    run.until(f"round {number}", lambda: run.finalized() >= number)
    due = time.monotonic() + delay_s
    run.until("the next kill", lambda: time.monotonic() > due or run.finalized() >= number + 2)

    def kill() -> bool:
        with suppress(psutil.NoSuchProcess, IndexError):
            victims = run.find(kind)
            victims[int(choice * len(victims))].kill()
            return True
        return False

    run.until(f"the kill of {kind}", kill)
    if kind == "command":
        run.process.wait()
        run.start()


def sample(run: Run, samples: list[tuple[int, int]], stop: threading.Event) -> None:
    """Every second, the summed PSS of the run's processes and the size of the largest Raft journal."""
    while not stop.wait(1):
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            processes = [process for _, process in run.processes()]
            journals = [path.stat().st_size for path in run.home.path.glob("aggregator-*/journal")]
            samples.append((sum(each.memory_full_info().pss for each in processes), max(journals, default=0)))


def check_bounds(samples: list[tuple[int, int]]) -> Iterator[Check]:
    memory, journal = [size for size, _ in samples], max(size for _, size in samples)
    early, late = max(memory[: len(memory) // 2]), max(memory[len(memory) // 2 :])
    yield (
        max(memory) <= MAX_MEMORY_BYTES and late <= MAX_GROWTH * early,
        f"memory: at most {early / MIB:.0f} MiB in the first half, and {late / MIB:.0f} MiB in the second",
    )
    yield 0 < journal <= MAX_JOURNAL_BYTES, f"Raft journals: at most {journal // 1024} KiB"


def check_chain(run: Run, rounds: int) -> Iterator[Check]:
    with reopen(run.home, ipfs=False) as (url, address, _):
        contract = Contract(Rpc(url), address)
        history, balance_wei = contract.snapshot()
        events = map(abi.event, contract.rpc.call("eth_getLogs", {"address": address, "fromBlock": "0x0"}))
        finalized = [event.values["round"] for event in events if event.name == "Finalized"]
    shown = run.shown()  # A round that was shown twice would have been lost in between.
    yield (
        finalized == list(range(1, rounds + 1)) and shown == sorted(set(shown)),
        f"rounds: {len(set(finalized))} of {rounds} finalized, in {len(finalized)} transactions",
    )
    members, pool_wei = history.members.values(), run.home.manifest.plan.pay.pool_wei
    paid_wei, staked_wei = sum(m.earned_wei for m in members), len(members) * history.terms.stake_wei
    burned_wei = sum(member.slashed_wei for member in members)
    yield (
        paid_wei + history.refund_wei == pool_wei and balance_wei == pool_wei + staked_wei - burned_wei,
        f"money in wei: a pool of {pool_wei}, {paid_wei} paid and {history.refund_wei} left; "
        f"{staked_wei} staked and {burned_wei} burned; the contract holds {balance_wei}",
    )
    yield from check_budgets(run.home, history)


def check_budgets(home: Home, history: History) -> Iterator[Check]:
    """Each update on the chain was booked once, and another accountant finds the bookings within the plan."""
    privacy = home.manifest.plan.privacy
    for member in history.members.values():
        with closing(sqlite3.connect(home.path / "budgets" / f"{member.name}.sqlite")) as db:
            keys = [key for (key,) in db.execute("SELECT key FROM charges WHERE released ORDER BY id")]
            booked = db.execute("SELECT noise, rate, sum(steps) FROM charges GROUP BY noise, rate").fetchall()
        sent = [f"{each.number}:{each.base}" for each in history.rounds if member.address in each.submissions]
        accountant = PLDAccountant()
        for noise, rate, steps in booked:
            accountant.compose(PoissonSampledDpEvent(rate, GaussianDpEvent(noise)), steps)
        spent = accountant.get_epsilon(privacy.delta)
        yield (
            keys == sent and member.epsilon is not None and max(spent, member.epsilon) <= privacy.epsilon,
            f"{member.name}: {len(sent)} updates and {len(keys)} releases; epsilon {member.epsilon} as stated, "
            f"{spent:.6f} by dp-accounting, of {privacy.epsilon:g}",
        )


def check_audit(home: Home, rounds: int) -> Check:
    done = subprocess.run([PROGRAM, "audit", "--json", "--home", home.path], capture_output=True, text=True)
    if done.returncode:
        return False, f"audit: {done.stderr.strip()}"
    audit = json.loads(done.stdout)
    return audit["rounds"] == rounds and not audit["notes"], f"audit: {done.stdout.strip()}"


def main(seed: int, rounds: int, kills: int) -> None:
    rng = random.Random(seed)
    kinds = list(islice(deal(rng), kills))
    # At most two kills follow one round, and the last rounds leave time for kills that are late.
    numbers = sorted(rng.sample(2 * list(range(rounds - 5)), kills))
    folder, started = Path(tempfile.mkdtemp(prefix="fedledger-soak-")), time.monotonic()
    print(f"seed {seed}: {rounds} rounds and {kills} kills, in {folder}", file=sys.stderr)
    samples, stop = [], threading.Event()
    with closing(Run(folder, rounds)) as run:
        threading.Thread(target=sample, args=(run, samples, stop), daemon=True).start()
        for count, (kind, number) in enumerate(zip(kinds, numbers, strict=True), 1):
            strike(run, rng, kind, number)
            print(f"kill {count}/{kills}, after round {run.finalized()}: {kind}", file=sys.stderr)
        run.until("its last round", lambda: run.process.poll() == 0)
        stop.set()
    tally = ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).most_common())
    checks = [
        ("Traceback" not in run.log.read_text(), f"{kills} kills in {time.monotonic() - started:.0f} s: {tally}"),
        *check_chain(run, rounds),
        check_audit(run.home, rounds),
        *check_bounds(samples),
    ]
    for ok, figures in checks:
        print("ok    " if ok else "FAILED", figures)
    if not all(ok for ok, _ in checks):
        sys.exit(f"the soak failed. The run is kept in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("seed", 0), ("rounds", 300), ("kills", 100):
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if not 0 <= arguments.kills <= 2 * (arguments.rounds - 5):
        parser.error("there is room for two kills in each round but the last five")
    main(**vars(arguments))

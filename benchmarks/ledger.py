"""Builds a long ledger on the real local chain, contract and IPFS node, and times the commands that read it.

    python benchmarks/ledger.py DIR [--peers 1000] [--rounds 100]

Every transaction and report is real, and nobody trains. The folder is that of a run with `round.keep_updates = 1`:
the scores of all rounds but the last are drawn at random, and their updates do not exist. It is kept, and a build that
was stopped goes on where it was.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

PROGRAM = Path(sys.executable).with_name("fedledger")


def build(folder: Path, peers: int, rounds: int, seconds: float) -> bool:
    """Whether the ledger is whole. It stops after the round in which `seconds` run out."""
    import torch

    from fedledger.common.cid import cid_of
    from fedledger.learning.state import Memory
    from fedledger.learning.tasks import load_task
    from fedledger.ledger.results import HALVING, Result
    from fedledger.ledger.rpc import Rpc
    from fedledger.ledger.wallet import Wallet, address_of
    from fedledger.network.founding import endow, found
    from fedledger.network.home import Home
    from fedledger.network.services import services
    from fedledger.node.documents import Line, Report
    from fedledger.node.federation import Federation, encode_model
    from fedledger.node.settler import Settler, Workings
    from fedledger.node.updates import header_for, pack
    from fedledger.planfile import load_plan
    from fedledger.storage.blobs import Blobs
    from fedledger.storage.sealing import seal

    class Direct(Rpc):
        def call(self, method: str, *params: str) -> object:
            """Hands a transaction to the chain without the trip through its endpoint."""
            return (
                stack.chain.send(*params) if method == "eth_sendRawTransactionSync" else super().call(method, *params)
            )

    torch.set_num_threads(1)
    sizes = f"local.peers={peers}", f"training.rounds={rounds}"
    plan = load_plan(None, [*sizes, "local.behaviours={}", "privacy.mode=off", "round.keep_updates=1"])
    home, stop = Home(folder), time.monotonic() + seconds
    with home.claim(plan), services(home) as stack:
        endow(home, plan, stack.chain)
        contract, owner = found(home, plan, load_task(plan, 0), stack.rpc, stack.ipfs)
        keys, blobs, history = home.keys, Blobs(stack.ipfs), contract.history()
        federation, signers = Federation(contract, blobs, history), keys.aggregators[: history.quorum]
        direct = Direct(stack.rpc)
        wallets = {wallet.address: wallet for wallet in (Wallet(direct, key) for key in keys.peers)}
        for address, wallet in wallets.items():
            if history.members[address].status == "admitted":
                contract.join(wallet, history.terms.stake_wei)
        if not history.rounds:
            contract.send(owner, "start")
        first = federation.weights(history.model(0))
        models = [blobs.add(encode_model(federation.network, first + shift)) for shift in (1e-3, 2e-3)]
        workings = Workings(numbers=[], memory=Memory(), moments=[]).encode()
        sealed = blobs.add(seal(workings, federation.charter.reader))

        def update(peer: str) -> str:
            assert current is not None
            if current.number < rounds:
                return cid_of(f"{current.number} {peer}".encode())
            header = header_for(federation, current, peer, history.members[peer].records)
            return blobs.add(pack(federation, current, header, 0.01 * torch.randn_like(first)))

        def drawn() -> Result:
            assert current is not None
            evidence = {peer: round(random.gauss(3, 2), 1) for peer in sorted(current.submissions, key=str.lower)}
            progress, total = round(3 / rounds, 4), sum(map(abs, evidence.values()))
            same = {"verdict": "usable", "size_bytes": 10_000, "records": 1, "bid": 0, "weight": round(1 / peers, 6)}
            lines = [Line(peer=p, update=current.submissions[p], evidence=e, **same) for p, e in evidence.items()]
            both = {"round": current.number, "model": models[current.number % 2]}
            figures = {"loss": 1.0, "metrics": {"accuracy": 0.5}, "progress": progress}
            report = Report(base=current.base, workings=sealed, lines=lines, **both, **figures)
            scores = tuple((peer, int(HALVING * progress * each / total)) for peer, each in evidence.items())
            return Result(report=blobs.add(report.encode()), scores=scores, penalties=(), **both)

        contract.refresh(history)
        while (current := history.current) and time.monotonic() < stop:
            for member in history.awaited:
                contract.submit(wallets[member.address], current.number, update(member.address), current.number / 100)
            contract.refresh(history)
            if current.number < rounds:
                result = drawn()
            else:
                settler = Settler(federation, keys.reader)
                settler.follow(rounds - 1)
                result = settler.propose(current)
            contract.finalize(owner, result, {address_of(key): contract.domain.sign(result, key) for key in signers})
            contract.refresh(history)
            print(f"\rround {current.number} of {rounds}", end="", file=sys.stderr)
        print(file=sys.stderr)
        home.note(finished=history.ended is not None)
    return history.ended is not None


def timed(*words: object, cwd: Path | None = None) -> tuple[float, float]:
    """The seconds from a process's start to its exit, and the MiB of the largest process, itself or a child."""
    command, started = list(map(str, words)), time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, cwd=cwd) as process:
        said = process.stderr.read() if process.stderr else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{said}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def measure(folder: Path, audit: bool) -> None:
    """With --home on the stopped run, and by address while it is served. No query leaves anything for the next."""
    last = json.loads((folder / "run.json").read_bytes())["plan"]["training"]["rounds"]
    queries = ["ledger peers", "ledger peer peer-7", f"ledger round {last // 2}", "ledger rounds"]
    stopped = {
        each: timed(PROGRAM, *each.split(), "--home", folder) for each in [*queries, "status", *["audit"] * audit]
    }
    serve = [PROGRAM, "serve", "--home", folder]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            where = server.stdout.readline().split() if server.stdout else []
            served = {each: f"{timed(PROGRAM, *each.split(), *where)[0]:.1f} s" for each in queries}
        finally:
            server.terminate()
    print("| Command | `--home`, stopped | `--rpc`, served | Largest process |\n| --- | --- | --- | --- |")
    for each, (seconds, mib) in stopped.items():
        print(f"| `{each}` | {seconds:.1f} s | {served.get(each, '')} | {mib:.0f} MiB |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peers", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--build", type=float, metavar="SECONDS", help="only build, and for about this long")
    parser.add_argument("--no-audit", action="store_true")
    options = parser.parse_args()
    if not ((manifest := options.folder / "run.json").exists() and json.loads(manifest.read_bytes())["finished"]):
        if options.build:
            sys.exit(0 if build(options.folder, options.peers, options.rounds, options.build) else "not yet whole")
        # In a process of its own, since a child's peak of memory starts from its parent's.
        subprocess.run([sys.executable, *sys.argv, "--build", "inf"], check=True)
    if not options.build:
        measure(options.folder, not options.no_audit)


if __name__ == "__main__":
    main()

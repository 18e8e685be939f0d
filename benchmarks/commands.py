"""Times each command and each call of the Python API once, from the start of its process, on two sizes of table.

    python benchmarks/commands.py [small] [large]

benchmarks/ledger.py times the queries on a long ledger.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from random import randrange
from typing import NamedTuple

PROGRAM = Path(sys.executable).with_name("fedledger")
PATIENCE_S = 60


class Size(NamedTuple):
    peers: int
    rows: int
    """Of each peer."""
    columns: int
    rounds: int
    predictions: int


SIZES = {"small": Size(3, 300, 8, 3, 100), "large": Size(10, 20_000, 40, 10, 250_000)}

COMMANDS = {
    "--help": "--help",
    "new": "new fresh",
    "check PLAN": "check plan.toml",
    "check PLAN FILE": "check plan.toml 0.csv",
    "run": "run plan.toml --home run",
    "status": "status --home run",
    "ledger peers": "ledger peers --home run",
    "ledger peer": "ledger peer peer-2 --home run",
    "ledger rounds": "ledger rounds --home run",
    "ledger round": "ledger round 2 --home run",
    "ledger compare": "ledger compare 1 2 --home run",
    "audit": "audit --home run",
    "export": "export last.safetensors --home run",
    "export --round": "export first.safetensors --round 1 --home run",
    "predict": "predict new.csv --home run",
    "predict --json": "predict new.csv --model last.safetensors --json",
    "personalise": "personalise --home run --peer peer-1",
    "experiment": "experiment sweep.toml --out sweep",
}
CALLS = {
    "import fedledger": "pass",
    "open_ledger": "with fedledger.open_ledger('run') as ledger: ledger.peers(), ledger.rounds()",
    "load_model": "fedledger.load_model(home='run').module",
    "predict": "fedledger.predict('new.csv', 'last.safetensors')",
    "export": "fedledger.export('api.safetensors', home='run')",
    "personalise": "fedledger.personalise(home='run', peer='peer-2')",
    "run": "fedledger.run('plan.toml', home='api')",
    "run_experiment, resumed": "fedledger.run_experiment('sweep.toml', 'sweep')",
}


def write_files(size: Size) -> None:
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    draw = np.random.default_rng(0)
    truth, files = draw.normal(size=size.columns), [f"{peer}.csv" for peer in range(size.peers)]
    rows = {"validation.csv": max(300, size.rows // 4), "new.csv": size.predictions} | dict.fromkeys(files, size.rows)
    for name, count in rows.items():
        x = draw.normal(size=(size.columns, count)).round(3)
        table = {f"x{number}": column for number, column in enumerate(x)}
        table["region"] = draw.choice(["north", "east", "south", "west"], count)
        table["outcome"] = np.where(truth @ x + draw.normal(size=count) > 0, "yes", "no")
        pyarrow.csv.write_csv(pa.table(table), name)
    task = '[task]\nname = "table"\nlabel = "outcome"\nvalidation = "validation.csv"\n'
    Path("owner.toml").write_text(owner := f"{task}[training]\nrounds = {size.rounds}\n")
    Path("plan.toml").write_text(plan := f"{owner}[local]\ndata = {files}\n")
    Path("sweep.toml").write_text(f"{plan}[sweep]\nseeds = [0, 1]\n")
    Path("bad.toml").write_text(f"{plan}[privacy]\nepsilom = 4\n")


def timed(*command: str | Path, code: int = 0, patient: bool = False) -> float:
    """A patient one is tried again, since the owner's node may not have got there yet. The last try counts."""
    deadline = time.monotonic() + PATIENCE_S * patient
    while True:
        started = time.perf_counter()
        done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        if done.returncode == code:
            return time.perf_counter() - started
        if time.monotonic() > deadline:
            sys.exit(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{done.stderr}")


def on_one_machine() -> Iterator[tuple[str, float]]:
    yield "`run`, a bad plan", timed(PROGRAM, "run", "bad.toml", code=2)
    for name, words in COMMANDS.items():
        yield f"`{name}`", timed(PROGRAM, *words.split())
    for name, code in CALLS.items():
        yield f"Python: `{name}`", timed(sys.executable, "-c", f"import fedledger\n{code}")


def across_hosts(size: Size) -> Iterator[tuple[str, float]]:
    """Through the gateway of an owner's node, on loopback. No other node runs, so nobody trains."""

    def act(member: str, words: str, patient: bool = False) -> tuple[str, float]:
        return f"`{words.split()[0]}`, deployed", timed(PROGRAM, *words.split(), "--home", member, patient=patient)

    def add(name: str, role: str, terms: str, options: str) -> Iterator[tuple[str, float]]:
        yield act("owner", f"invite {name} --role {role} --out {name}.invite {terms}")
        yield f"`join`, as {role}", act(name, f"join {name}.invite --wait {PATIENCE_S} {options}")[1]

    yield act("owner", f"create owner.toml --host 127.0.0.1 --port {free_ports()} --set round.min_peers=1")
    with subprocess.Popen([PROGRAM, "node", "--home", "owner"], stderr=subprocess.DEVNULL) as node:
        try:
            started = time.perf_counter()
            act("owner", "status", patient=True)
            yield "`node`, until it answers", time.perf_counter() - started
            yield from add("peer", "peer", f"--records {size.rows}", "--data 0.csv --ceiling inf")
            if size != SIZES["small"]:  # The rest read no table.
                return
            for name in "abcd":
                yield from add(name, "aggregator", "", f"--host 127.0.0.1 --port {free_ports()}")
            yield act("peer", "rejoin", patient=True)
            for member, words in [
                *(("owner", "fund 1"), ("peer", "leave"), ("owner", "reinstate peer"), ("peer", "rejoin")),
                *(("a", "approve c d"), ("b", "approve c d"), ("owner", "replace c d"), ("owner", "revoke c")),
                *(("owner", "start"), ("peer", "status"), ("peer", "leave"), ("owner", "close")),
                *(("peer", "withdraw"), ("peer", "statement")),
            ]:
                yield act(member, words)
        finally:
            node.terminate()


def free_ports() -> int:
    """The first of two in a row."""
    while True:
        port = randrange(15_000, 30_000, 2)
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return port


def main() -> None:
    names, times = sys.argv[1:] or list(SIZES), {}
    if not set(names) <= set(SIZES):
        sys.exit(__doc__)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ |= dict.fromkeys(["XDG_DATA_HOME", "XDG_STATE_HOME"], f"{folder}/user")  # Spends no real budget.
            write_files(SIZES[name])
            for steps in on_one_machine(), across_hosts(SIZES[name]):
                for what, seconds in steps:
                    print(f"{name}: {what}: {seconds:.2f} s", file=sys.stderr)
                    times.setdefault(what, {})[name] = f"{seconds:.1f} s"
    for name in names:
        print(f"{name}:", ", ".join(f"{count:,} {what}" for what, count in SIZES[name]._asdict().items()))
    print(f"\n| | {' | '.join(names)} |\n|{' --- |' * (len(names) + 1)}")
    for what, each in times.items():
        print(f"| {what} | {' | '.join(each.get(name, '') for name in names)} |")


if __name__ == "__main__":
    main()

"""`fedledger ledger ...` and `fedledger serve`."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, make_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from ..common.errors import BadInput
from ..hosts.sources import opened
from .options import CsvOption, HomeOption, JsonOption, one_format
from .output import cell, print_csv, print_fields, print_json, print_table, say

if TYPE_CHECKING:
    from ..node.queries import Ledger, RoundSummary

app = Typer(help="Read who submitted, scored and earned what.", no_args_is_help=True)

RpcOption = Annotated[str | None, Option("--rpc", metavar="URL", help="A chain's JSON-RPC URL, in place of --home.")]
ContractOption = Annotated[str | None, Option("--contract", metavar="ADDRESS", help="The contract on that chain.")]
IpfsOption = Annotated[str | None, Option("--ipfs", metavar="URL", help="Kubo's API, for reasons and metrics.")]

_PEER = ["name", "address", "status", "records", "score", "earned", "slashed", "epsilon"]
_ROUND = ["loss", "progress", "paid", "gas", "model"]
_ENTRY = ["evidence", "weight", "score", "paid", "reason"]


@app.command()
def peers(
    home: HomeOption = None,
    rpc: RpcOption = None,
    contract: ContractOption = None,
    ipfs: IpfsOption = None,
    json: JsonOption = False,
    csv: CsvOption = False,
) -> None:
    """Every peer's score, pay and privacy spent."""
    from ..node.queries import PeerSummary

    one_format(json, csv)
    with _open(home, rpc, contract, ipfs, needs_ipfs=False) as ledger:
        rows = ledger.peers()
    _print(json, csv, PeerSummary, rows, _PEER)


@app.command()
def rounds(
    home: HomeOption = None,
    rpc: RpcOption = None,
    contract: ContractOption = None,
    ipfs: IpfsOption = None,
    json: JsonOption = False,
    csv: CsvOption = False,
) -> None:
    """Every finalized round's metrics, pay and gas."""
    from ..node.queries import RoundSummary

    one_format(json, csv)
    with _open(home, rpc, contract, ipfs) as ledger:
        rows = ledger.rounds()
    metrics = list({name: None for row in rows for name in row.metrics or ()})
    if json:
        print_json(rows)
    elif csv:
        names = dict.fromkeys([*(field.name for field in fields(RoundSummary) if field.name != "metrics"), *metrics])
        flat = [SimpleNamespace(**dict.fromkeys(metrics) | vars(row) | (row.metrics or {})) for row in rows]
        print_csv(make_dataclass("Row", names), flat)
    else:
        print_table([_flat(row, metrics) for row in rows], ["round", "updates", *metrics, *_ROUND])


@app.command()
def compare(
    first: Annotated[int, Argument(metavar="A")],
    second: Annotated[int, Argument(metavar="B")],
    home: HomeOption = None,
    rpc: RpcOption = None,
    contract: ContractOption = None,
    ipfs: IpfsOption = None,
    json: JsonOption = False,
) -> None:
    """Two rounds' validation metrics and epsilon, side by side."""
    if first == second:
        raise BadInput("give two different rounds.")
    with _open(home, rpc, contract, ipfs) as ledger:
        both = [ledger.round(first), ledger.round(second)]
    figures = {each.round: (each.metrics or {}) | {"loss": each.loss, "epsilon": each.epsilon} for each in both}
    if json:
        return print_json([{"round": each.round, "model": each.model, **figures[each.round]} for each in both])
    print_comparison({f"round {number}": each for number, each in figures.items()})
    return say(
        "Metrics are from the validation set."
        + " Without an epsilon, there is no privacy." * any(each.epsilon is None for each in both)
    )


@app.command()
def peer(
    who: Annotated[str, Argument(help="A peer's name, its address, or the start of its address.")],
    home: HomeOption = None,
    rpc: RpcOption = None,
    contract: ContractOption = None,
    ipfs: IpfsOption = None,
    json: JsonOption = False,
    csv: CsvOption = False,
) -> None:
    """Why one peer was paid what it was, round by round."""
    from ..node.queries import Entry

    one_format(json, csv)
    with _open(home, rpc, contract, ipfs) as ledger:
        detail = ledger.peer(who)
    _print(json, csv, Entry, detail.rounds, ["round", *_ENTRY], detail, _PEER)


@app.command()
def round(
    number: Annotated[int, Argument(metavar="N")],
    home: HomeOption = None,
    rpc: RpcOption = None,
    contract: ContractOption = None,
    ipfs: IpfsOption = None,
    json: JsonOption = False,
    csv: CsvOption = False,
) -> None:
    """One round: who signed it, and what each peer got."""
    from ..node.queries import Entry

    one_format(json, csv)
    with _open(home, rpc, contract, ipfs) as ledger:
        detail = ledger.round(number)
    metrics = list(detail.metrics or ())
    heading = ["round", "updates", *metrics, *_ROUND, "epsilon", "report", "transaction", "signers", "signer_names"]
    _print(json, csv, Entry, detail.peers, ["name", *_ENTRY], detail if json else _flat(detail, metrics), heading)


def print_comparison(sides: Mapping[str, Mapping[str, float | None]]) -> None:
    """Two named sets of figures side by side, with the change from the first to the second."""
    first, second = sides.values()
    rows = []
    for name in {**first, **second}:
        old, new = first.get(name), second.get(name)
        change = None if old is None or new is None else ("+" if new >= old else "") + _figure(name, new - old)
        figures = dict(zip(sides, (_figure(name, old), _figure(name, new)), strict=True))
        rows.append(SimpleNamespace(figure=name, **figures, change=change))
    print_table(rows, ["figure", *sides, "change"])


def _flat(summary: "RoundSummary", metrics: Sequence[str]) -> SimpleNamespace:
    """With each metric as a field of its own, ready to print."""
    found = summary.metrics or {}
    shown = {name: _figure(name, found.get(name)) for name in metrics if name != "accuracy"}
    return SimpleNamespace(**vars(summary) | shown)


def _figure(name: str, value: float | None) -> str:
    return cell(name, value) if value is None or name == "accuracy" else f"{value:.4f}"


def serve(home: HomeOption = None, json: JsonOption = False) -> None:
    """Serve a stopped run's chain and IPFS node on loopback, for other tools, until Ctrl-C."""
    from ..network.home import Home, Live
    from ..network.services import reopen

    folder = Home.existing(home)
    with reopen(folder) as (rpc, contract, ipfs), suppress(KeyboardInterrupt):
        elsewhere = (folder.path / "live.json").exists()
        folder.save(Live(rpc=rpc, ipfs=ipfs))
        if json:
            print_json({"rpc": rpc, "contract": contract, "ipfs": ipfs})
        else:
            print(f"--rpc {rpc} --contract {contract} --ipfs {ipfs}")
        print(end="", flush=True)
        say("Another command serves them already." if elsewhere else "Serving until Ctrl-C.")
        if not elsewhere:
            signal.pause()


@contextmanager
def _open(
    home: Path | None, rpc: str | None, contract: str | None, ipfs: str | None, needs_ipfs: bool = True
) -> Iterator["Ledger"]:
    from ..node.queries import Ledger, connect

    if rpc and contract and not home:
        if needs_ipfs and not ipfs:
            say("Reasons and metrics are on IPFS: add --ipfs to see them.")
        yield connect(rpc, contract, ipfs)
    elif rpc or contract or ipfs:
        raise BadInput("give either --home, or --rpc and --contract together, with --ipfs if you have it.")
    else:
        with opened(home, needs_ipfs) as found:
            yield Ledger(found.contract, found.blobs, found.outline)


def _print(
    json: bool,
    csv: bool,
    kind: type,
    rows: Sequence[Any],
    columns: Sequence[str],
    detail: Any = None,
    heading: Sequence[str] = (),
) -> None:
    if json:
        print_json(detail or rows)
    elif csv:
        print_csv(kind, rows)
    else:
        if detail:
            print_fields(detail, heading)
        print_table(rows, columns)

"""Runs a founded federation to its end: starts its processes, acts as its owner, and tells how it goes."""

import json
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

from ..common.errors import FedledgerError
from ..common.files import write
from ..learning.tasks import Records, load_task
from ..ledger.history import Round
from ..ledger.wallet import Wallet
from ..ledger.watch import Watch
from ..node.aggregator import Cluster
from ..node.card import keep
from ..node.documents import Report, read
from ..node.federation import Federation
from ..node.queries import Ledger
from ..node.status import summary
from ..plan import LocalPlan
from ..privacy.budget import Budget, BudgetSpent
from . import jobs
from .budgets import totals
from .founding import found
from .home import Home, Live
from .outcome import Display, LocalPeer, RunResult
from .preflight import check_unchanged
from .processes import Processes, cores, reserved_ports
from .services import Services

QUIET_S = 3  # How long a round may wait before the display says for whom.
REMIND_S = 10
GIVE_UP = 60  # Times the plan's patience, for a step that the replicas or the peers' processes must take.


def supervise(
    home: Home,
    plan: LocalPlan,
    services: Services,
    display: Display,
    started: float,
    done: dict[int, float],
    seed: int | None = None,
) -> RunResult:
    """`done` has the time at which each round ended, and outlasts a call that fails."""
    task = load_task(plan, plan.local.seed)
    if home.manifest.contract:
        check_unchanged(plan, task)
    test = task.test()  # Now, since its file may change.
    contract, owner = found(home, plan, task, services)
    home.save(Live(rpc=services.rpc, ipfs=services.ipfs))
    display.say(f"ledger: --rpc {services.rpc} --contract {contract.address} --ipfs {services.ipfs}")
    endpoints = jobs.Endpoints(services.rpc, services.chain.websocket_url, services.ipfs, contract.address)
    federation, watch = endpoints.connect()

    def before_restart(name: str) -> None:
        if name.startswith("peers"):
            check_unchanged(plan, task)

    def measure(model: str, records: Records) -> dict[str, float]:
        return task.metrics(federation.network.outputs(federation.weights(model), records.x), records.y)

    validation = task.validation() if task.has_metrics else None
    own_metrics = partial(measure, records=validation) if validation else lambda _: {}
    processes = Processes(plan.code, before_restart)
    with closing(watch), reserved_ports(plan.local.replicas) as ports, closing(processes):
        _start(processes, home, plan, endpoints, ports, seed)
        _Supervisor(federation, watch, owner, processes, display, started, done, own_metrics).run()

    ends, history, ledger = list(done.values()), federation.history, Ledger(federation.contract, federation.blobs)
    metrics = {name: _shown(value) for name, value in measure(history.model(len(history.finalized)), test).items()}
    result = RunResult(
        accuracy=metrics.get("accuracy"),
        metrics=metrics,
        measured_on="test" if task.has_test else "validation",
        rounds=ledger.rounds(),
        peers=[
            LocalPeer(**vars(peer), behaviour=name, epsilon_total=peer.epsilon if total is None else _shown(total))
            for peer, name, total in zip(ledger.peers(), plan.local.cast, totals(home), strict=True)
        ],
        first_round_done_s=round(ends[0], 3) if ends else None,
        round_s=round(median(b - a for a, b in pairwise(ends)), 3) if len(ends) > 1 else None,
        total_s=round(time.perf_counter() - started, 3),
        stopped=history.ended or None,
        home=str(home.path),
        contract=contract.address,
    )
    keep(home.path, federation)
    write(home.path / "result.json", json.dumps(asdict(result)).encode())
    home.note(finished=True)
    for path in filter(Path.exists, plan.budgets):
        Budget(path).forget(contract.address)
    return result


def _shown(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _start(
    processes: Processes, home: Home, plan: LocalPlan, endpoints: jobs.Endpoints, ports: list[int], seed: int | None
) -> None:
    keys, addresses = home.keys, [f"127.0.0.1:{port}" for port in ports]
    workers = min(cores(), len(keys.peers))
    for worker in range(workers):
        hosted = dict(list(enumerate(keys.peers))[worker::workers])
        name = f"peers-{worker + 1}"
        processes.start(name, partial(jobs.host_peers, home, name, endpoints, plan, hosted, seed=seed), home.log(name))
    for number, (key, address) in enumerate(zip(keys.aggregators, addresses, strict=True), 1):
        name = f"aggregator-{number}"
        cluster = Cluster(address, [other for other in addresses if other != address], keys.raft, home.path / name)
        processes.start(name, partial(jobs.aggregate, home, name, endpoints, key, keys.reader, cluster), home.log(name))


class _Supervisor:
    def __init__(
        self,
        federation: Federation,
        watch: Watch,
        owner: Wallet,
        processes: Processes,
        display: Display,
        started: float,
        done: dict[int, float],
        own_metrics: Callable[[str], dict[str, float]],
    ) -> None:
        self._federation, self._history, self._watch = federation, federation.history, watch
        self._send = partial(federation.contract.send, owner)
        self._processes, self._display, self._started = processes, display, started
        self._shown = max(done, default=len(self._history.finalized))
        self._done, self._own_metrics = done, own_metrics
        self._stage: tuple[int, bool] | None = None
        self._stage_since = self._remind_at = 0.0

    def run(self) -> None:
        """Until the federation ends."""
        while self._history.ended is None or self._shown < len(self._history.finalized):
            with self._watch.racing():
                self._check_processes()
                self._steer()
            self._watch.wait(0.2)
            for finalized in self._history.finalized[self._shown :]:
                self._show(finalized)

    def _check_processes(self) -> None:
        try:
            for name in self._processes.check():
                self._display.say(f"{name} died, and was started again")
        except BudgetSpent as error:
            if self._history.rounds:
                raise
            self._send("close", f"a peer refused the plan. {str(error).partition(' Its budget')[0]}")
            self._watch.wait(0)

    def _steer(self) -> None:
        history, current, now = self._history, self._history.current, time.monotonic()
        if history.ended is not None:
            return
        if (stage := (len(history.rounds), current is None or current.closed)) != self._stage:
            self._stage, self._stage_since = stage, now
            self._remind_at = now + min(QUIET_S, history.terms.deadline_s / 2)
        waited_s = now - self._stage_since
        left_s = history.terms.deadline_s - waited_s if current and not current.closed else None
        if current and left_s is not None and (reason := self._dead_end(current, left_s)):
            self._send("close", f"too few peers: {reason}, and round.min_peers is {history.terms.min_peers}")
        elif not history.rounds and all(member.status == "active" for member in history.members.values()):
            self._send("start")
        elif (waited_s if left_s is None else -left_s) > GIVE_UP * self._federation.plan.round.patience_s:
            raise FedledgerError(f"{summary(history)}, for {waited_s:.0f} s. The logs in the run's folder say why.")
        elif now > self._remind_at:
            self._remind_at = now + REMIND_S
            self._display.say(
                summary(history) + ("" if left_s is None else f", {max(0, left_s):.0f} s to the deadline")
            )

    def _dead_end(self, current: Round, left_s: float) -> str | None:
        """Why the open round can never close, if so."""
        needed, sent = self._history.terms.min_peers, current.answers
        if (active := sum(member.status == "active" for member in self._history.members.values())) < needed:
            return f"{active} not suspended in round {current.number}"
        return f"{sent} answered by the deadline of round {current.number}" if left_s < -1 and sent < needed else None

    def _show(self, finalized: Round) -> None:
        assert finalized.result is not None
        elapsed_s = time.perf_counter() - self._started
        report = read(self._federation.blobs, finalized.result.report, Report)
        report = report.model_copy(update={"metrics": report.metrics | self._own_metrics(report.model)})
        self._shown, self._done[finalized.number] = finalized.number, elapsed_s
        self._processes.forgive()
        self._display.round_done(report, self._history.terms.rounds, elapsed_s)
        for peer, slash in finalized.penalties.items():
            self._display.say(f"{self._history.members[peer].name} was {'slashed' if slash else 'suspended'}")

"""Runs a founded federation to its end: starts its processes, acts as its owner, and tells how it goes."""

import json
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from statistics import median

from ..common.errors import FedledgerError
from ..common.files import write
from ..ledger.contract import Contract
from ..ledger.history import Round
from ..ledger.outline import Outline
from ..ledger.rpc import Rpc
from ..ledger.wallet import Wallet
from ..ledger.watch import Watch
from ..node.documents import Report, read
from ..node.queries import Ledger
from ..node.retention import Retention, notice
from ..node.status import summary
from ..plan import LocalPlan
from ..storage.blobs import Blobs
from .endpoints import Endpoints
from .forkserver import preload
from .founding import endow
from .home import Home, Live
from .outcome import Display, LocalPeer, PlanRefused, RunResult
from .pacing import UNHURRIED_S, Patience
from .processes import Helper, Processes, cores, later, reserved_ports
from .services import Services

NODES = f"{__package__}.jobs", f"{__package__}.warm"
"""What the fork server imports while the owner's work has the other core."""
KEPT_ROUNDS = 100  # In full. A longer run reads the others again at its end.
LOOK_S = 0.1  # Between looks at the processes and the peers, however many events come.
QUIET_S = 3  # How long a round may wait before the display says for whom.
REMIND_S = 10


def supervise(
    home: Home,
    plan: LocalPlan,
    services: Services,
    display: Display,
    started: float,
    done: dict[int, float],
    seed: int | None,
    ray: str | None,
) -> RunResult:
    """`done` has the time at which each round ended, and outlasts a call that fails."""
    if warning := notice(plan):
        display.say(warning)
    endow(home, plan, services.chain)
    rpc, blobs = Rpc(services.rpc), Blobs(services.ipfs)
    owner = Wallet(rpc, home.keys.owner)
    make = later("steward:Steward", home, plan, services.rpc, services.ipfs)
    with closing(Helper(make, plan.code, display.say, home.log("owner"))) as steward:
        founding = steward.begin("found")
        preload(*NODES)
        address, has_metrics, has_test = founding()
        home.save(Live(rpc=services.rpc, ipfs=services.ipfs))
        display.say(f"ledger: --rpc {services.rpc} --contract {address} --ipfs {services.ipfs}")
        endpoints = Endpoints(services.rpc, services.ipfs, address)
        own_metrics = partial(steward.call, "measure") if has_metrics else lambda _: {}
        processes = Processes(plan.code, lambda name: steward.call("check_data") if name.startswith("peers") else None)
        with reserved_ports(plan.local.replicas) as ports, closing(processes):
            _start(processes, home, plan, endpoints, ports, seed, ray)
            contract = Contract(rpc, address)
            with closing(Watch(contract, stream=True)) as watch:
                _Supervisor(plan, contract, blobs, watch, owner, processes, display, started, done, own_metrics).run()
            conclusion = steward.begin("conclude")

        whole = Outline(contract, watch.history) if len(watch.history.finalized) <= KEPT_ROUNDS else None
        ends, ledger = list(done.values()), Ledger(contract, blobs, whole)
        rounds, (measured, totals) = ledger.rounds(), conclusion()
        metrics = {name: _shown(value) for name, value in measured.items()}
        result = RunResult(
            accuracy=metrics.get("accuracy"),
            metrics=metrics,
            measured_on="test" if has_test else "validation",
            rounds=rounds,
            peers=[
                LocalPeer(**vars(peer), behaviour=name, epsilon_total=peer.epsilon if total is None else _shown(total))
                for peer, name, total in zip(ledger.peers(), plan.local.cast, totals, strict=True)
            ],
            first_round_done_s=round(ends[0], 3) if ends else None,
            round_s=round(median(b - a for a, b in pairwise(ends)), 3) if len(ends) > 1 else None,
            total_s=round(time.perf_counter() - started, 3),
            stopped=watch.history.ended or None,
            home=str(home.path),
            contract=address,
        )
        write(home.path / "result.json", json.dumps(asdict(result)).encode())
        home.note(finished=True)
        steward.call("forget")
    return result


def _shown(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _start(
    processes: Processes,
    home: Home,
    plan: LocalPlan,
    endpoints: Endpoints,
    ports: list[int],
    seed: int | None,
    ray: str | None,
) -> None:
    keys, addresses = list(enumerate(home.keys.peers)), [f"127.0.0.1:{port}" for port in ports]
    workers = 1 if ray else min(cores(), len(keys))
    for worker in range(workers):
        name, hosted = f"peers-{worker + 1}", dict(keys[worker::workers])
        processes.start(name, later("jobs:host_peers", home, name, endpoints, plan, hosted, seed, ray), home.log(name))
    for place in range(len(addresses)):
        name = f"aggregator-{place + 1}"
        processes.start(name, later("jobs:aggregate", home, name, endpoints, place, addresses), home.log(name))


class _Supervisor:
    def __init__(
        self,
        plan: LocalPlan,
        contract: Contract,
        blobs: Blobs,
        watch: Watch,
        owner: Wallet,
        processes: Processes,
        display: Display,
        started: float,
        done: dict[int, float],
        own_metrics: Callable[[str], dict[str, float]],
    ) -> None:
        self._blobs, self._history, self._watch = blobs, watch.history, watch
        self._send = partial(contract.send, owner)
        self._patience = Patience(plan)
        self._retention = Retention(blobs, watch.history, plan)
        self._processes, self._display, self._started = processes, display, started
        self._shown = max(done, default=len(self._history.finalized))
        self._done, self._own_metrics = done, own_metrics
        self._stage: tuple[int, bool] | None = None
        self._stage_since = self._remind_at = 0.0

    def run(self) -> None:
        """Until the federation ends."""
        history, look_at = self._history, 0.0
        while history.ended is None:
            self._show_new()
            with self._watch.racing():
                if time.monotonic() > look_at:
                    look_at = time.monotonic() + LOOK_S
                    self._check_processes()
                    self._steer()
                if self._may_start():
                    self._send("start")
            self._watch.wait(LOOK_S)
        self._show_new()

    def _may_start(self) -> bool:
        history = self._history
        waiting = history.ended is None and not history.rounds
        return waiting and all(member.status == "active" for member in reversed(history.members.values()))

    def _show_new(self) -> None:
        for each in self._history.finalized[self._shown :]:
            self._show(each)
        self._retention.tick()
        self._history.forget(self._shown - KEPT_ROUNDS)

    def _check_processes(self) -> None:
        try:
            for name in self._processes.check():
                self._display.say(f"{name} died, and was started again")
        except PlanRefused as error:
            if self._history.rounds:
                raise
            self._send("close", f"a peer refused the plan. {str(error).partition(' Its budget')[0]}")
            self._watch.wait(0)

    def _steer(self) -> None:
        history, current, now = self._history, self._history.current, time.monotonic()
        if history.ended is not None:
            return
        votes = len(current.votes) if current else 0
        if (stage := (len(history.rounds), current is None or current.closed)) != self._stage:
            self._stage, self._stage_since = stage, now
            self._patience.begin(votes)
            self._remind_at = now + min(QUIET_S, history.terms.deadline_s / 2)
        waited_s = now - self._stage_since
        left_s = history.terms.deadline_s - waited_s if current and not current.closed else None
        if current and left_s is not None and (reason := self._dead_end(current, left_s)):
            self._send("close", f"too few peers: {reason}, and round.min_peers is {history.terms.min_peers}")
        elif self._patience.is_over(waited_s if left_s is None else -left_s, votes):
            raise FedledgerError(f"{summary(history)}, for {waited_s:.0f} s. The logs in the run's folder say why.")
        elif now > self._remind_at:
            self._remind_at = now + REMIND_S
            near = left_s is not None and history.terms.deadline_s != UNHURRIED_S
            self._display.say(summary(history) + (f", {max(0, left_s or 0):.0f} s to the deadline" if near else ""))

    def _dead_end(self, current: Round, left_s: float) -> str | None:
        """Why the open round can never close, if so."""
        needed, sent = self._history.terms.min_peers, current.answers
        if (active := sum(member.status == "active" for member in self._history.members.values())) < needed:
            return f"{active} not suspended in round {current.number}"
        return f"{sent} answered by the deadline of round {current.number}" if left_s < -1 and sent < needed else None

    def _show(self, finalized: Round) -> None:
        assert finalized.result is not None
        elapsed_s = time.perf_counter() - self._started
        report = read(self._blobs, finalized.result.report, Report)
        report = report.model_copy(update={"metrics": report.metrics | self._own_metrics(report.model)})
        self._shown, self._done[finalized.number] = finalized.number, elapsed_s
        self._processes.forgive()
        self._display.round_done(report, self._history.terms.rounds, elapsed_s)
        for peer, slash in finalized.penalties.items():
            self._display.say(f"{self._history.members[peer].name} was {'slashed' if slash else 'suspended'}")

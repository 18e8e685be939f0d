"""Local peers that train on a Ray cluster.

Only training moves: a worker is sent the code, the records and the model, and gives back the change. Keys, budgets, the
chain and IPFS stay on this machine and on loopback, so a cost is booked here before any worker trains.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from ..common import code
from ..common.errors import FedledgerError
from ..learning.player import Models, Player, Sent, Train
from ..learning.policies import Decision, View
from ..learning.recipe import Recipe
from ..learning.records import Records
from ..learning.tasks import load_task, network_of
from ..learning.weights import Network
from ..ledger.watch import Watch
from ..node.federation import Federation
from ..node.peer import Peer, attend
from ..node.trainer import Trainer
from ..plan import Plan
from ..privacy.budget import Cost
from ..privacy.randomness import Randomness
from .processes import MAX_DEATHS

KEPT = 16  # Peers' records that a worker keeps unpacked, and with them their frozen features.


def attend_away(ray: Any, federation: Federation, watch: Watch, peers: Sequence[Peer]) -> None:
    """Run the peers until the federation ends, with up to two trainings waiting for each of the cluster's cores."""
    pool = ThreadPoolExecutor(2 * max(1, int(ray.cluster_resources().get("CPU", 0))))
    try:
        attend(federation, watch, [cast(Peer, _Crew(ray, federation, watch, peers, pool))])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Crew:
    """Many peers that step as one, each in a thread."""

    def __init__(
        self, ray: Any, federation: Federation, watch: Watch, peers: Sequence[Peer], pool: ThreadPoolExecutor
    ) -> None:
        self._ray, self._federation, self._watch, self._peers, self._pool = ray, federation, watch, peers, pool
        self.public = peers[0].public
        self._turn = threading.Lock()
        """The peers share one history and one model, so one runs at a time, except while it waits for a worker."""
        self._remote = ray.remote(num_cpus=1, max_retries=MAX_DEATHS - 1)(_train)
        self._setting = ray.put((federation.plan, code.held(), federation.network.frozen_file()))
        self._put_base = lru_cache(maxsize=1)(ray.put)
        for peer in peers:
            self._enlist(peer.player)

    def step(self) -> bool:
        return True in list(self._pool.map(self._step, self._peers))

    def _step(self, peer: Peer) -> bool:
        with self._turn:
            self._watch.wait(0)
            with self._watch.racing():
                return peer.step()
        return True

    def _enlist(self, player: Player) -> None:
        """From now on, whatever its behaviour trains is trained by a worker."""
        federation, act, own = self._federation, player.act, self._ray.put(player.records)
        cost = Trainer(federation.plan, federation.network, federation.recipe, player.records).each

        def act_away(view: View, decision: Decision, model: Models, train: Train) -> Sent:
            def away(records: Records, key: bytes | None) -> Tensor:
                held = [self._setting, own if records is player.records else self._ray.put(records)]
                base = self._put_base(model(view.number - 1))
                return self._await(partial(self._remote.remote, held, cost, view.number, base, key))

            return act(view, decision, model, away)

        player.act = act_away

    def _await(self, submit: Callable[[], Any]) -> Tensor:
        errors = self._ray.exceptions
        with torch.random.fork_rng(devices=[]):  # The peers that run meanwhile seed the generator for themselves.
            self._turn.release()
            try:
                return self._ray.get(submit())
            except errors.RayTaskError as error:
                if isinstance(error.cause, FedledgerError):
                    raise type(error.cause)(f"on Ray: {error.cause}") from error
                raise FedledgerError(f"training failed on Ray: {type(error.cause).__name__}: {error.cause}") from error
            except errors.RayError as error:
                raise FedledgerError(f"training failed on Ray: {str(error).strip().splitlines()[0]}") from error
            finally:
                self._turn.acquire()


def _train(held: list[Any], cost: Cost, number: int, base: Tensor, key: bytes | None) -> Tensor:
    """In a worker. `held` refers to the setting and the records, which it may have unpacked before."""
    with code.blamed():
        plan, network, recipe = _setting(held[0])
        trainer = Trainer(plan, network, recipe, records := _fetched(held[1]))
        trainer.each = cost  # What was booked, whatever this machine would calibrate.
        return trainer.train(number, base, records, Randomness(key))


@lru_cache(maxsize=KEPT)
def _fetched(reference: Any) -> Any:
    import ray

    return ray.get(reference)


@cache
def _setting(reference: Any) -> tuple[Plan, Network, Recipe]:
    plan, copies, frozen = _fetched(reference)
    code.adopt(copies)
    network = network_of(task := load_task(plan))
    if frozen:
        network.load_frozen(frozen)
    return plan, network, task.recipe()

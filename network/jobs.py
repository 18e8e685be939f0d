"""What the processes of a local run do."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from ..learning.tasks import load_task
from ..ledger.contract import Contract
from ..ledger.rpc import Rpc
from ..ledger.watch import Watch
from ..node.aggregator import Aggregator, Cluster
from ..node.federation import Federation
from ..node.peer import attend, local_peers
from ..plan import LocalPlan
from ..storage.blobs import Blobs
from .budgets import budget_for
from .home import Home
from .roster import enrolled


@dataclass(frozen=True)
class Endpoints:
    rpc: str
    websocket: str
    ipfs: str
    contract: str

    def connect(self) -> tuple[Federation, Watch]:
        contract = Contract(Rpc(self.rpc), self.contract)
        watch = Watch(contract, self.websocket)
        return Federation(contract, Blobs(self.ipfs), watch.history), watch


def aggregate(home: Home, name: str, endpoints: Endpoints, key: str, reader_key: str, cluster: Cluster) -> None:
    with enrolled(home, name, "aggregator", [name]) as on_lead:
        Aggregator(*endpoints.connect(), key, reader_key, cluster, on_lead).run()


def host_peers(
    home: Home, name: str, endpoints: Endpoints, plan: LocalPlan, keys: Mapping[int, str], seed: int | None = None
) -> None:
    """Run some of the plan's peers, given by their places in it. Only a test gives a `seed`."""
    with enrolled(home, name, "peer", [f"peer-{place + 1}" for place in keys]):
        federation, watch = endpoints.connect()
        (folder := home.path / "memories").mkdir(exist_ok=True)
        task, budget_of = load_task(plan, plan.local.seed), partial(budget_for, home, plan)
        attend(federation, watch, local_peers(federation, plan, task, keys, budget_of, seed, folder))

"""What the processes of a local run do."""

from collections.abc import Mapping, Sequence
from functools import partial

from ..learning.tasks import load_task
from ..node.aggregator import Aggregator, Cluster
from ..node.peer import attend, local_peers
from ..plan import LocalPlan
from ..privacy.budget import BudgetSpent
from .away import attend_away
from .budgets import budget_for
from .cluster import connected
from .endpoints import Endpoints
from .home import Home
from .outcome import PlanRefused
from .roster import enrolled


def aggregate(home: Home, name: str, endpoints: Endpoints, place: int, addresses: Sequence[str]) -> None:
    """Run the replica at this place among the `addresses` of Raft."""
    keys, own = home.keys, addresses[place]
    cluster = Cluster(own, [other for other in addresses if other != own], keys.raft, home.path / name)
    with enrolled(home, name, "aggregator", [name]) as on_lead:
        Aggregator(*endpoints.connect(), keys.aggregators[place], keys.reader, cluster, on_lead).run()


def host_peers(
    home: Home,
    name: str,
    endpoints: Endpoints,
    plan: LocalPlan,
    keys: Mapping[int, str],
    seed: int | None,
    ray: str | None,
) -> None:
    """Run some of the plan's peers, by their places in it. They may train on `ray`. Only a test gives a `seed`."""
    with enrolled(home, name, "peer", [f"peer-{place + 1}" for place in keys]):
        federation, watch = endpoints.connect()
        (folder := home.path / "memories").mkdir(exist_ok=True)
        task, budget_of = load_task(plan, plan.local.seed), partial(budget_for, home, plan)
        try:
            peers = local_peers(federation, plan, task, keys, budget_of, seed, folder)
        except BudgetSpent as error:
            raise PlanRefused(str(error)) from None
        if ray is None:
            return attend(federation, watch, peers)
        with connected(ray) as cluster:
            attend_away(cluster, federation, watch, peers)

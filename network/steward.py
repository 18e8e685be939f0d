"""The part of the owner's work that needs the task and torch. The supervisor has a helper process do it."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from ..learning.codecs.coder import Coder
from ..learning.population import behaviour_of
from ..learning.tasks import Records, load_task, network_of
from ..ledger.contract import Contract
from ..ledger.rpc import Rpc
from ..node.card import keep
from ..node.federation import Federation
from ..plan import LocalPlan
from ..privacy.budget import Budget
from ..storage.blobs import Blobs
from .budgets import totals
from .founding import found
from .home import Home
from .pacing import paced, shortage
from .preflight import check_unchanged


class Steward:
    def __init__(self, home: Home, plan: LocalPlan, rpc: str, ipfs: str, say: Callable[[str], None]) -> None:
        self._home, self._plan, self._rpc, self._ipfs, self._say = home, plan, rpc, ipfs, say
        self._task = load_task(plan, plan.local.seed)
        if home.manifest.contract:
            self.check_data()
        if plan.fingerprints:
            _ = self._test  # Now, since its file may change.
        self._validation = self._task.validation() if self._task.has_metrics else None

    def check_data(self) -> None:
        check_unchanged(self._plan, self._task)

    def found(self) -> tuple[str, bool, bool]:
        """The contract's address, and whether the task has metrics of its own and test data."""
        plan = self._plan if self._home.manifest.contract else self._paced()
        contract, _ = found(self._home, plan, self._task, self._rpc, self._ipfs)
        return contract.address, self._task.has_metrics, self._task.has_test

    def measure(self, model: str) -> dict[str, float]:
        """On the validation set, for a task with metrics of its own."""
        assert self._validation is not None
        return self._measure(model, self._validation)

    def conclude(self) -> tuple[dict[str, float], list[float | None]]:
        """Keep the last model. Gives its test metrics, and what each peer's data set has spent in all runs."""
        federation, history = self._federation, self._federation.history
        federation.contract.refresh(history)
        keep(self._home.path, federation)
        return self._measure(history.model(len(history.finalized)), self._test), totals(self._home)

    def forget(self) -> None:
        """Once the run is noted as finished, no stored update will be sent again."""
        for path in filter(Path.exists, self._plan.budgets):
            Budget(path).forget(self._federation.contract.address)

    def _paced(self) -> LocalPlan:
        plan, network = self._plan, network_of(self._task)
        if line := shortage(self._home.path, plan, network.max_file_bytes, Coder(plan, network).max_file_bytes):
            self._say(line)
        return paced(
            plan, network.size, all(behaviour_of(name, None, plan.code).answers for name in {*plan.local.cast})
        )

    @cached_property
    def _test(self) -> Records:
        return self._task.test()

    @cached_property
    def _federation(self) -> Federation:
        contract = Contract(Rpc(self._rpc), str(self._home.manifest.contract))
        return Federation(contract, Blobs(self._ipfs), contract.history())

    def _measure(self, model: str, records: Records) -> dict[str, float]:
        outputs = self._federation.network.outputs(self._federation.weights(model), records.x)
        return self._task.metrics(outputs, records.y)

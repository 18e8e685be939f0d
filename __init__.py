"""Private federated learning with contribution scores and pay on a ledger that anyone can audit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .common.errors import BadInput, FedledgerError

if TYPE_CHECKING:
    from .experiments.results import Results
    from .experiments.run import run_experiment
    from .learning.tasks.parts import Site, Task
    from .network.api import run
    from .network.services import open_ledger
    from .node.queries import Ledger, connect
    from .trained.exporting import export
    from .trained.model import Model
    from .trained.personal import personalise
    from .trained.predicting import predict
    from .trained.sources import load_model

__all__ = [
    "BadInput",
    "FedledgerError",
    "Ledger",
    "Model",
    "Results",
    "Site",
    "Task",
    "connect",
    "export",
    "load_model",
    "open_ledger",
    "personalise",
    "predict",
    "run",
    "run_experiment",
]

_MODULES = {
    "Ledger": ".node.queries",
    "Model": ".trained.model",
    "Results": ".experiments.results",
    "Site": ".learning.tasks.parts",
    "Task": ".learning.tasks.parts",
    "connect": ".node.queries",
    "export": ".trained.exporting",
    "load_model": ".trained.sources",
    "open_ledger": ".network.services",
    "personalise": ".trained.personal",
    "predict": ".trained.predicting",
    "run": ".network.api",
    "run_experiment": ".experiments.run",
}


def __getattr__(name: str) -> Any:
    """These are loaded on first use, since torch takes over a second to import."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)

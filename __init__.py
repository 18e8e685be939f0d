"""Private federated learning with contribution scores and pay on a ledger that anyone can audit."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .common.errors import BadInput, FedledgerError

if TYPE_CHECKING:
    from .network.services import open_ledger
    from .node.queries import Ledger, connect

__all__ = ["BadInput", "FedledgerError", "Ledger", "connect", "open_ledger"]

_MODULES = {"Ledger": ".node.queries", "connect": ".node.queries", "open_ledger": ".network.services"}


def __getattr__(name: str) -> Any:
    """These are loaded on first use, since web3 takes over a second to import."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)

"""A Ray cluster, for a run's peers or an experiment's runs."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from ..common.errors import BadInput
from .forkserver import ENVIRONMENT

CONNECT_S = 5
_ADVICE = "Give its head as --ray HOST:PORT."


def require_ray(address: str) -> None:
    """Ray itself would go on calling a silent address for many minutes."""
    if find_spec("ray") is None:
        raise BadInput("--ray needs Ray. Install it with: pip install 'fedledger[ray]'")
    try:
        if (url := urlsplit(address if "//" in address else f"//{address}")).port is not None:
            socket.create_connection((url.hostname, url.port), CONNECT_S).close()
    except (OSError, ValueError) as error:
        raise BadInput(f"there is no Ray cluster at {address}: {error}. {_ADVICE}") from None


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The module `ray`, as a driver of the cluster at this address."""
    require_ray(address)
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, runtime_env={"env_vars": ENVIRONMENT})
    except (ConnectionError, ValueError) as error:
        cause = str(error).partition(". ")[0]
        raise BadInput(f"there is no Ray cluster at {address}: {cause}. {_ADVICE}") from None
    try:
        yield ray
    finally:
        ray.shutdown()

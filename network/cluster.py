"""A Ray cluster, for a run's peers or an experiment's runs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from ..common.errors import BadInput
from .forkserver import ENVIRONMENT


def require_ray() -> None:
    if find_spec("ray") is None:
        raise BadInput("--ray needs Ray. Install it with: pip install 'fedledger[ray]'")


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """The module `ray`, as a driver of the cluster at this address."""
    require_ray()
    import ray

    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, runtime_env={"env_vars": ENVIRONMENT})
    except (ConnectionError, ValueError) as error:
        raise BadInput(f"there is no Ray cluster at {address}: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()

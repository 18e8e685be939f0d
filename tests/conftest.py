import signal
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, settings

from fedledger.network.home import Home
from fedledger.network.services import services
from support.world import World

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and would pass that on to the runs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def budgets(tmp_path_factory):
    """No test touches the user's own privacy budgets, or the list of code that they have allowed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """One real Anvil and Kubo, on which each test founds a federation of its own."""
    with services(Home(tmp_path_factory.mktemp("stack"))) as started:
        yield started


@pytest.fixture
def world(stack, tmp_path):
    return partial(World, stack, tmp_path)

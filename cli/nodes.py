"""The commands that run until they are stopped."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from ..common.errors import FedledgerError
from .logs import Style, log_to_stderr
from .options import DirectOption, OwnHomeOption, host_and_port

LogOption = Annotated[Style, Option("--log", help="The form of the log on stderr.")]
ListenOption = Annotated[
    str, Option(metavar="HOST:PORT", help="It has no authentication: only the gateway may reach it.")
]
StoreOption = Annotated[Path, Option("--home", metavar="DIR", help="Where it keeps its state.")]


def node(home: OwnHomeOption, rpc: DirectOption = None, log: LogOption = Style.text) -> None:
    """Run this folder's owner, aggregator or peer."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Beside a busy core, more threads are many times slower.
    from ..hosts.member import Member

    member = Member(home, "owner", "aggregator", "peer", rpc=rpc)
    with member.running(), _logged(log, member.identity.name):
        if member.identity.role == "owner":
            from ..hosts.owner_node import OwnerNode

            OwnerNode(member).run()
        elif member.identity.role == "aggregator":
            from ..hosts.aggregator_node import AggregatorNode

            AggregatorNode(member).run()
        else:
            from ..hosts import peer_node

            peer_node.run(member)


def chain(home: StoreOption, listen: ListenOption, log: LogOption = Style.text) -> None:
    """Run the local chain apart from the owner's node."""
    from ..hosts import parts

    with _logged(log, "chain"):
        parts.run_chain(home.absolute(), host_and_port(listen))


def ipfs(
    home: StoreOption,
    listen: ListenOption,
    swarm_port: Annotated[int, Option(min=2, max=65535, help="Where aggregators reach it.")],
    swarm_key: Annotated[Path, Option(metavar="FILE", help="It is made if it is missing.")],
    log: LogOption = Style.text,
) -> None:
    """Run the owner's IPFS node apart from the owner's node."""
    from ..hosts import parts

    with _logged(log, "ipfs"):
        parts.run_ipfs(home.absolute(), host_and_port(listen), swarm_port, swarm_key.absolute())


@contextmanager
def _logged(style: Style, name: str) -> Iterator[None]:
    """The end, too, goes into the log in its form. Being told to stop is no failure."""
    log_to_stderr(style, name)
    try:
        yield
    except KeyboardInterrupt:
        logging.getLogger(__name__).info("stopped")
    except (FedledgerError, OSError) as error:
        logging.getLogger(__name__).error("%s", error)
        raise Exit(getattr(error, "exit_code", 1)) from None

"""Who is up in a local run, and who leads.

Each process keeps a card in the run's folder, and holds a lock beside it. The system drops the lock when the process
dies, so a card that was left behind deceives nobody.
"""

import fcntl
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from ..common.files import Document, write
from .home import Home

Role = Literal["aggregator", "peer"]


class Card(Document):
    what = "a card in the run's roster"
    name: str
    pid: int
    role: Role
    members: list[str]
    """The names of the aggregator or the peers that live in the process."""
    leading: bool = False


@contextmanager
def enrolled(home: Home, name: str, role: Role, members: Sequence[str]) -> Iterator[Callable[[bool], None]]:
    """List this process for the length of the block. Yields a function by which it says whether it leads."""
    path = home.path / "roster" / f"{name}.json"

    def note(leading: bool) -> None:
        write(path, Card(name=name, pid=os.getpid(), role=role, members=list(members), leading=leading).encode())

    path.parent.mkdir(exist_ok=True)
    with path.with_suffix(".lock").open("ab") as lock:
        note(False)  # Before the lock, which would bring the last card to life.
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield note


def living(home: Home) -> list[Card]:
    """The cards of the processes that are up, the latest written first."""
    paths = sorted(home.path.glob("roster/*.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
    return [Card.decode(path.read_bytes()) for path in paths if _is_held(path.with_suffix(".lock"))]


def roster(home: Home) -> tuple[list[tuple[str, str, bool]], str | None]:
    """Each aggregator's and each peer's name, role and whether it is up; and the leader's name."""
    local, cards = home.manifest.plan.local, living(home)
    up = {member for card in cards for member in card.members}
    counts = {"aggregator": local.replicas, "peer": len(local.cast)}
    members = [(f"{role}-{number}", role) for role, count in counts.items() for number in range(1, count + 1)]
    return [(name, role, name in up) for name, role in members], next((c.name for c in cards if c.leading), None)


def _is_held(path: Path) -> bool:
    with path.open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False

"""The privacy budget of one data set, in a file that outlives restarts and federations."""

import hashlib
import math
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from platformdirs import user_data_path

from ..common.errors import BadInput, FedledgerError
from ..common.files import Unreadable, check_format, write
from .accountant import Mechanism, epsilon

FORMAT = 1
_LOCK_WAIT_S = 60
_SCHEMA = f"""
PRAGMA page_size = 16384;
PRAGMA user_version = {FORMAT};
CREATE TABLE charges (
    id INTEGER PRIMARY KEY, federation TEXT NOT NULL, key TEXT NOT NULL,
    noise REAL, rate REAL,  -- both NULL for training without privacy
    steps INTEGER NOT NULL, released INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX unused ON charges (federation) WHERE NOT released;
CREATE TABLE totals (federation TEXT NOT NULL, noise REAL, rate REAL, steps INTEGER NOT NULL);
CREATE TABLE latest (federation TEXT PRIMARY KEY, key TEXT NOT NULL, result BLOB NOT NULL);
"""
_SETTINGS = "PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON; PRAGMA secure_delete = OFF;"  # Results are sealed.

_Steps = Counter[Mechanism | None]


class BudgetSpent(FedledgerError):
    """Training would take the data set past its ceiling."""


@dataclass(frozen=True)
class Cost:
    """Steps of one mechanism, and the delta at which the ceiling applies. No mechanism means no privacy."""

    mechanism: Mechanism | None
    steps: int
    delta: float

    @property
    def epsilon(self) -> float:
        return _epsilon(Counter({self.mechanism: self.steps}), self.delta)

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise BadInput(f"A privacy cost needs at least one step, and has {self.steps}.")


def budget_path(data_set: str) -> Path:
    """Where this user keeps the budget of the data set with this name."""
    name = hashlib.sha256(data_set.encode(errors="replace")).hexdigest()[:32]
    return user_data_path("fedledger") / "budgets" / f"{name}.sqlite"


class Budget:
    """Any number of processes may share the file. It is open only during a call, and never while `produce` runs."""

    def __init__(self, path: Path, ceiling: float = 8.0) -> None:
        if not ceiling >= 0:
            raise BadInput(f"The privacy ceiling must be 0 or more, and is {ceiling}.")
        self.path, self.ceiling = path.absolute(), ceiling
        if not self.path.exists():
            _create(self.path)
        with self._transaction() as db:
            if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)

    def spent(self, delta: float, federation: str | None = None) -> float:
        """Epsilon for all that is booked, or for one federation's part."""
        with self._transaction() as db:
            booked = _booked(db, federation)
        return _epsilon(booked, delta)

    def check(self, federation: str, cost: Cost) -> float:
        """Raise unless the federation's whole `cost` fits, and return the epsilon that it would bring the total to.

        What the federation has booked already is part of that cost.
        """
        with self._transaction() as db:
            booked, own = _booked(db), _booked(db, federation)
        more = Counter({cost.mechanism: cost.steps}) - own
        self._afford(booked, more, cost.delta)
        return _epsilon(booked + more, cost.delta)

    def release(
        self, federation: str, key: str, cost: Cost, produce: Callable[[], bytes], agreed: float = math.inf
    ) -> bytes:
        """Book `cost`, then call `produce`, then store its bytes. One charge never lets two results out.

        The federation's latest key gives the stored bytes again, free. An older key is charged anew.
        The federation's own charges never pass the epsilon `agreed`, whatever keys it asks for.
        """
        while True:
            with self._transaction() as db:
                if (stored := _stored(db, federation, key)) is not None:
                    return stored
                charge = self._book(db, federation, key, cost)
                if agreed < math.inf and (total := _epsilon(_booked(db, federation), cost.delta)) > agreed:
                    raise BudgetSpent(f"This round would bring the federation to epsilon {total:.4g}, past {agreed:g}.")
            result = produce()
            with self._transaction() as db:
                if db.execute("UPDATE charges SET released = 1 WHERE id = ? AND NOT released", (charge,)).rowcount:
                    if (stored := _stored(db, federation, key)) is not None:
                        return stored  # Another process answered this key, under a charge for another cost.
                    db.execute("REPLACE INTO latest VALUES (?, ?, ?)", (federation, key, result))
                    return result
            # Another process used the charge first. Take its bytes, or pay again if they are gone.

    def forget(self, federation: str) -> None:
        """Drop the stored updates of a federation that has ended, by the start of its name. Its charges stay."""
        with self._transaction() as db:
            db.execute("DELETE FROM latest WHERE instr(federation, ?) = 1", (federation,))

    def _book(self, db: sqlite3.Connection, federation: str, key: str, cost: Cost) -> int:
        """A charge under which nothing has been released: the one that a crash left behind, or a new one."""
        noise, rate = (cost.mechanism.noise, cost.mechanism.rate) if cost.mechanism else (None, None)
        row, columns = (federation, key, noise, rate, cost.steps), "(federation, key, noise, rate, steps)"
        find = f"SELECT id FROM charges WHERE NOT released AND {columns} IS (?, ?, ?, ?, ?)"
        unused = db.execute(find, row).fetchone()
        self._afford(_booked(db), Counter() if unused else Counter({cost.mechanism: cost.steps}), cost.delta)
        if not unused:
            db.execute(f"INSERT INTO charges {columns} VALUES (?, ?, ?, ?, ?)", row)
            total = cost.steps, federation, noise, rate
            raise_total = "UPDATE totals SET steps = steps + ? WHERE (federation, noise, rate) IS (?, ?, ?)"
            if not db.execute(raise_total, total).rowcount:
                db.execute("INSERT INTO totals (steps, federation, noise, rate) VALUES (?, ?, ?, ?)", total)
        # Pages that are free before a transaction need no copy in its journal.
        db.execute("DELETE FROM latest WHERE federation = ?", (federation,))
        return db.execute(find, row).fetchone()[0]

    def _afford(self, booked: _Steps, more: _Steps, delta: float) -> None:
        if self.ceiling < math.inf and (total := _epsilon(booked + more, delta)) > self.ceiling:
            raise BudgetSpent(
                f"This training would take the data set from epsilon {_epsilon(booked, delta):.4g} to {total:.4g} "
                f"at delta {delta:g}, past its ceiling of {self.ceiling:g}. Its budget is in {self.path}."
            )

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """The file, locked against other writers. What the block changes is on disk when it ends."""
        what = f"The privacy budget {self.path}"
        try:
            with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=rw", _LOCK_WAIT_S, uri=True)) as db, db:
                db.executescript(f"{_SETTINGS} BEGIN IMMEDIATE")
                if not (found := db.execute("PRAGMA user_version").fetchone()[0]):
                    raise sqlite3.DatabaseError("it holds no budget")
                check_format(what, found, FORMAT)
                yield db
        except sqlite3.OperationalError as error:
            raise FedledgerError(f"{what} cannot be used: {error}.") from None
        except sqlite3.DatabaseError as error:
            raise Unreadable(
                f"{what} is damaged: {error}. Restore it: a new file would forget what was spent."
            ) from None


def _create(path: Path) -> None:
    """The file appears whole or not at all, so an empty one is damage and never a fresh start."""
    draft = path.with_name(f".{path.name}.{uuid4().hex}")
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(_SCHEMA)
        empty = db.serialize()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(draft, empty)
        with suppress(FileExistsError):  # Unlike a rename, a link cannot replace another process's new budget.
            path.hardlink_to(draft)
        draft.unlink()
    except OSError as error:
        raise FedledgerError(f"The privacy budget {path} cannot be created: {error.strerror}.") from None


def _stored(db: sqlite3.Connection, federation: str, key: str) -> bytes | None:
    row = db.execute("SELECT result FROM latest WHERE federation = ? AND key = ?", (federation, key)).fetchone()
    return row[0] if row else None


def _booked(db: sqlite3.Connection, federation: str | None = None) -> _Steps:
    rows = db.execute(
        "SELECT noise, rate, sum(steps) FROM totals WHERE federation = coalesce(?, federation) GROUP BY noise, rate",
        (federation,),
    )
    return Counter({None if noise is None else Mechanism(noise, rate): steps for noise, rate, steps in rows})


def _epsilon(steps: _Steps, delta: float) -> float:
    return math.inf if None in steps else epsilon({m: count for m, count in steps.items() if m}, delta)

"""The local chain's blocks, receipts and logs, and Anvil's latest state. The journal can rebuild all of it.

What is added stays in one open transaction until a state is saved with it, so a crash leaves the two in step.
"""

import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic_core import from_json, to_json

from ..common.errors import FedledgerError
from ..common.files import Unreadable
from .rpc import Refused

MAX_LOG_BYTES = 2**24
"""In one answer, unless it is for one block, whose gas bounds it."""

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_spill = OFF;
BEGIN;
CREATE TABLE IF NOT EXISTS blocks (number INTEGER PRIMARY KEY, hash BLOB UNIQUE, sent BLOB UNIQUE, gas, body);
CREATE TABLE IF NOT EXISTS logs (number INTEGER, address, topics, checksum, body);
CREATE INDEX IF NOT EXISTS logs_by_block ON logs (number, address, topics);
CREATE TABLE IF NOT EXISTS state (format, covered, body);
COMMIT;
"""
_FORMAT = 1

Json = dict[str, Any]


class Archive:
    """For one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._open()
        except Unreadable:
            for suffix in "", "-wal":
                Path(f"{path}{suffix}").unlink(missing_ok=True)
            self._open()

    def _open(self) -> None:
        with self._named(), ExitStack() as on_failure:
            self._db = on_failure.enter_context(closing(sqlite3.connect(self._path, check_same_thread=False)))
            self._db.executescript(_SCHEMA)
            self.rewind()
            on_failure.pop_all()

    def close(self) -> None:
        self._db.close()

    def rewind(self) -> tuple[int, bytes] | None:
        """Forget what is not saved. Gives the saved state, after the size of the journal that it covers."""
        self._db.rollback()
        self.head: int = self._rows("SELECT coalesce(max(number), -1) FROM blocks")[0][0]
        saved = self._rows("SELECT covered, body FROM state WHERE format = ?", _FORMAT)
        if bool(saved) != (self.head >= 0):
            raise self._damaged()
        return (saved[0][0], self._inflated(saved[0][1])) if saved else None

    def save(self, covered: int, state: bytes) -> None:
        self._rows("DELETE FROM state")
        self._rows("INSERT INTO state VALUES (?, ?, ?)", _FORMAT, covered, zlib.compress(state, 1))
        self._rows("COMMIT")

    def add(self, block: Json, receipt: Json | None) -> None:
        """The next block, with its one transaction in full if it has any."""
        number, body = int(block["number"], 16), zlib.compress(to_json([block, receipt]), 1)
        sent, gas = _key(receipt["transactionHash"]) if receipt else None, int(block["gasUsed"], 16)
        self._rows("INSERT INTO blocks VALUES (?, ?, ?, ?, ?)", number, _key(block["hash"]), sent, gas, body)
        for log in receipt["logs"] if receipt else ():
            fields = _key(log["address"]), b"".join(map(_key, log["topics"])), zlib.crc32(text := to_json(log)), text
            self._rows("INSERT INTO logs VALUES (?, ?, ?, ?, ?)", number, *fields)
        self.head = number

    def find(self, by: Literal["number", "hash", "sent"], value: int | str) -> tuple[Json, Json | None] | None:
        """A block and its receipt. `sent` is the hash of its transaction."""
        rows = self._rows(f"SELECT body FROM blocks WHERE {by} = ?", _key(value) if isinstance(value, str) else value)
        return from_json(self._inflated(rows[0][0])) if rows else None

    def gas(self, transaction: str) -> int | None:
        rows = self._rows("SELECT gas FROM blocks WHERE sent = ?", _key(transaction))
        return rows[0][0] if rows else None

    def logs(self, first: int, last: int, addresses: Sequence[str], topics: Sequence[Sequence[str]] = ()) -> bytes:
        """As a JSON list. The address, and each topic, is one of those given for it, or any if none is."""
        query, values = "SELECT checksum, body FROM logs WHERE number BETWEEN ? AND ?", []
        fields = ["address", *(f"substr(topics, {1 + 32 * place}, 32)" for place in range(len(topics)))]
        for field, allowed in zip(fields, [addresses, *topics], strict=True):
            if allowed:
                query += f" AND {field} IN ({','.join('?' * len(allowed))})"
                values += map(_key, allowed)
        bodies, size = [], 0
        with (
            self._named(),
            closing(self._db.execute(f"{query} ORDER BY number, rowid", (first, last, *values))) as rows,
        ):
            for checksum, body in rows:
                if not isinstance(body, bytes) or zlib.crc32(body) != checksum:
                    raise self._damaged()
                if (size := size + len(body)) > MAX_LOG_BYTES and first < last:
                    raise Refused(f"these logs take over {MAX_LOG_BYTES:,} bytes: ask for a smaller range of blocks")
                bodies.append(body)
        return b"[%b]" % b",".join(bodies)

    def _rows(self, statement: str, *values: Any) -> list[Any]:
        with self._named():
            return self._db.execute(statement, values).fetchall()

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise FedledgerError(f"the local chain cannot use {self._path}: {error}") from None
        except sqlite3.DatabaseError:
            raise self._damaged() from None

    def _inflated(self, body: bytes) -> bytes:
        try:
            return zlib.decompress(body)
        except (zlib.error, TypeError):
            raise self._damaged() from None

    def _damaged(self) -> Unreadable:
        return Unreadable(f"{self._path} is damaged. Delete it, and the next start rebuilds it from the journal.")


def _key(digits: str) -> bytes:
    return bytes.fromhex(digits[2:])

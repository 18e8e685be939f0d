"""Reads a contract's events from a node that may limit queries, and may take blocks back."""

import hashlib
from collections.abc import Iterable
from typing import Any

from . import abi
from .abi import Event
from .rpc import ChainDown, Refused, Reorganised, Rpc


class Logs:
    def __init__(self, rpc: Rpc, address: str, confirmations: int) -> None:
        self.rpc = rpc
        self._address, self._confirmations = address, confirmations
        self._span = 2**32

    def confirmed(self) -> int:
        """The newest block that has its confirmations."""
        return self.rpc.number("eth_blockNumber") - self._confirmations

    def between(self, first: int, last: int) -> list[Event]:
        """Both ends count. Every node words its limits differently, so any refusal halves the range."""
        events: list[Event] = []
        while (span := min(self._span, last - first + 1)) > 0:
            query = {"address": self._address, "fromBlock": hex(first), "toBlock": hex(first + span - 1)}
            try:
                events += map(abi.event, self.rpc.call("eth_getLogs", query))
            except Refused as refusal:
                if span == 1:
                    raise ChainDown(f"{self.rpc.url} does not give the logs of block {first}: {refusal}") from None
                self._span = span // 2
            else:
                first += span
                if span == self._span:  # The limit may have been on results, which are fewer further on.
                    self._span += span // 8 + 1
        return sorted(events, key=lambda event: event.position)


class Cursor:
    """Gives each confirmed event once, and notices when one that it gave has left the chain."""

    def __init__(self, logs: Logs, first_block: int) -> None:
        self._logs, self._first = logs, first_block
        self._number, self._hash = first_block - 1, None
        self._count, self._digest = 0, b""

    @property
    def block(self) -> int:
        """The last that it has read."""
        return self._number

    def advance(self) -> list[Event]:
        """The new events. After an error, it stands where it stood."""
        if (number := self._logs.confirmed()) == self._number:
            return []
        block = self._block(max(0, number))  # Before the logs, so that a change between the two shows next time.
        if block is None:
            raise ChainDown(f"{self._logs.rpc.url} does not give block {number}.")
        if self._extends(number, block):
            events = self._logs.between(self._number + 1, number)
        else:  # Other blocks may hold the same events.
            events = self._logs.between(self._first, number)
            if _chained(b"", events[: self._count]) != self._digest:
                raise Reorganised(
                    f"the chain was reorganised at or before block {self._number}, and confirmed events are gone."
                )
            events = events[self._count :]
        self._number, self._hash = number, block["hash"]
        self._count, self._digest = self._count + len(events), _chained(self._digest, events)
        return events

    def _extends(self, number: int, block: dict[str, Any]) -> bool:
        if self._hash is None or block["parentHash"] == self._hash:
            return True
        return number > self._number and (self._block(self._number) or {}).get("hash") == self._hash

    def _block(self, number: int) -> dict[str, Any] | None:
        return self._logs.rpc.call("eth_getBlockByNumber", hex(number), False)


def _chained(digest: bytes, events: Iterable[Event]) -> bytes:
    for event in events:
        digest = hashlib.sha256(digest + repr(event).encode()).digest()
    return digest

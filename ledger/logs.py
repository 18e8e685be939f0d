"""Reads a contract's events from a node that may limit queries, and may take blocks back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from . import abi
from .abi import Event
from .rpc import ChainDown, Refused, Reorganised, Rpc

PAGE = 4096
"""About how many events are asked for at once."""


class Logs:
    def __init__(self, rpc: Rpc, address: str, confirmations: int) -> None:
        self.rpc = rpc
        self._address, self._confirmations = address, confirmations
        self._limit = 2**32

    def confirmed(self) -> int:
        """The newest block that has its confirmations."""
        return self.rpc.number("eth_blockNumber") - self._confirmations

    def block(self, number: int) -> dict[str, Any] | None:
        return self.rpc.call("eth_getBlockByNumber", hex(number), False)

    def hash(self, number: int) -> str | None:
        """A block's, which stands for every event up to that block."""
        return (self.block(number) or {}).get("hash")

    def anchor(self, number: int) -> Callable[[], None]:
        """A check that the chain up to a block is still as it is now, for a reader who makes several calls."""
        known = self.hash(number := max(0, number))

        def check() -> None:
            if self.hash(number) != known:
                raise Reorganised(
                    f"the chain was reorganised at or before block {number} while it was read. Ask again."
                )

        return check

    def between(self, first: int, last: int, topics: Sequence[Any] = ()) -> list[Event]:
        return list(self.stream(first, last, topics))

    def stream(self, first: int, last: int, topics: Sequence[Any] = ()) -> Iterator[Event]:
        """Both ends count. Every node words its limits differently, so any refusal halves the range."""
        wanted, where = 2**32 if topics else PAGE // 4, {"address": self._address, "topics": list(topics)}
        while (span := min(wanted, self._limit, last - first + 1)) > 0:
            try:
                logs = self.rpc.call("eth_getLogs", where | {"fromBlock": hex(first), "toBlock": hex(first + span - 1)})
            except Refused as refusal:
                if span == 1:
                    raise ChainDown(f"{self.rpc.url} does not give the logs of block {first}: {refusal}") from None
                self._limit = span // 2
            else:
                first, wanted = first + span, max(1, min(4 * span, span * PAGE // (len(logs) + 1)))
                if span == self._limit:  # The limit may have been on results, which are fewer further on.
                    self._limit += span // 8 + 1
                yield from sorted(map(abi.event, logs), key=lambda event: event.position)


class Cursor:
    """Gives each confirmed event once, and notices when one that it gave has left the chain."""

    def __init__(self, logs: Logs, first_block: int) -> None:
        self._logs, self._first = logs, first_block
        self._number, self._hash = first_block - 1, None
        self._count = self._digest = 0

    @property
    def block(self) -> int:
        """The last that it has read."""
        return self._number

    def advance(self) -> list[Event]:
        """The new events. After an error, it stands where it stood."""
        if (number := self._logs.confirmed()) == self._number:
            return []
        block = self._logs.block(max(0, number))  # Before the logs, so that a change between the two shows next time.
        if block is None:
            raise ChainDown(f"{self._logs.rpc.url} does not give block {number}.")
        if self._extends(number, block):
            events = self._logs.between(self._number + 1, number)
        else:  # Other blocks may hold the same events.
            events = self._logs.between(self._first, number)
            if _chained(0, events[: self._count]) != self._digest:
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
        return number > self._number and self._logs.hash(self._number) == self._hash


def _chained(digest: int, events: Iterable[Event]) -> int:
    """Through text, whose hash has a secret key. That of a number is easy to match."""
    for event in events:
        digest = hash(f"{digest}{event.name}{event.position}{event.transaction}{[*event.values.values()]}")
    return digest

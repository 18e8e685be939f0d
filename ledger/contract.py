"""The client of one deployed Federation contract."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from eth_abi.exceptions import DecodingError
from eth_utils.address import is_hex_address

from ..common import cid
from ..common.errors import BadInput
from . import abi
from .abi import Event
from .history import NO_PRIVACY, History, Round, Terms
from .results import Domain, Result
from .rpc import Refused, Rpc
from .wallet import Wallet

ADMISSIONS = 200  # In one transaction, which stays under 15 million gas.


class Contract:
    def __init__(self, rpc: Rpc, address: str) -> None:
        if not is_hex_address(address):
            raise BadInput(f"the contract's address should be 0x and 40 hexadecimal digits, not {address!r}.")
        self.rpc = rpc
        self.address: str = abi.checksummed(address)
        self.domain = Domain(int(rpc.call("eth_chainId"), 16), self.address)
        self.written = (0, 0)
        """The position of the last event that this client caused."""

    @classmethod
    def deploy(
        cls, rpc: Rpc, owner: Wallet, terms: Terms, aggregators: Sequence[str], charter: str, model: str, pool_wei: int
    ) -> Self:
        code = abi.deployment(terms, aggregators, cid.to_bytes(charter), cid.to_bytes(model))
        return cls(rpc, owner.send(None, code, pool_wei, gas=5_000_000)["contractAddress"])

    # Reading

    def read(self, function: str, *arguments: Any) -> tuple[Any, ...]:
        reply = self.rpc.call("eth_call", {"to": self.address, "data": abi.call(function, *arguments)}, "latest")
        return abi.returned(function, reply)

    def history(self) -> History:
        try:
            created, *events = self._events(*self.read("FIRST_BLOCK"))
        except (DecodingError, KeyError, ValueError):
            raise BadInput(f"there is no fedledger contract at {self.address} on {self.rpc.url}.") from None
        history = History(created)
        for event in events:
            history.apply(event)
        return history

    def refresh(self, history: History) -> bool:
        """Bring a history up to date, and say whether it was not."""
        position = history.position
        for event in self._events(position[0]):
            history.apply(event)
        return history.position != position

    def snapshot(self) -> tuple[History, int]:
        """The history, and the contract's balance in wei at its end, even while transactions go on."""
        history = self.history()
        while True:
            balance_wei = int(self.rpc.call("eth_getBalance", self.address, "latest"), 16)
            if not self.refresh(history):
                return history, balance_wei

    def _events(self, first_block: int) -> list[Event]:
        logs = self.rpc.call("eth_getLogs", {"address": self.address, "fromBlock": hex(first_block)})
        return [abi.event(log) for log in logs]

    def gas(self, rounds: Sequence[Round]) -> list[int]:
        """What all of each round's transactions used."""
        receipts = iter(self.rpc.call_each("eth_getTransactionReceipt", [t for r in rounds for t in r.transactions]))
        return [sum(int(next(receipts)["gasUsed"], 16) for _ in each.transactions) for each in rounds]

    # Writing. Each raises `Refused` if the contract does not allow it.

    def send(self, wallet: Wallet, function: str, *arguments: Any, value_wei: int = 0, gas: int | None = None) -> None:
        try:
            receipt = wallet.send(self.address, abi.call(function, *arguments), value_wei, gas)
        except Refused as refusal:
            raise Refused(f"{function}: {refusal}") from None
        self.written = max([self.written, *map(abi.position, receipt["logs"])])

    def admit(self, owner: Wallet, admissions: Sequence[tuple[str, int, str]]) -> None:
        """Admit peers, each given as its address, its number of records and its name."""
        for start in range(0, len(admissions), ADMISSIONS):
            self.send(owner, "admit", admissions[start : start + ADMISSIONS])

    def join(self, peer: Wallet, stake_wei: int) -> None:
        self.send(peer, "join", value_wei=stake_wei, gas=150_000)

    def submit(self, peer: Wallet, number: int, update: str, epsilon: float) -> None:
        spent = math.ceil(min(epsilon * 1e6, NO_PRIVACY))
        self.send(peer, "submit", number, cid.to_bytes(update), spent, gas=100_000)

    def finalize(self, sender: Wallet, result: Result, signatures: Mapping[str, bytes]) -> None:
        ordered = [signatures[signer] for signer in sorted(signatures, key=str.lower)]
        gas = 400_000 + 25_000 * (len(result.scores) + len(result.penalties))
        self.send(sender, "finalize", result.to_abi(), ordered, gas=gas)

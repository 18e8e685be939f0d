"""The client of one deployed Federation contract."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from ..common import cid
from ..common.errors import BadInput
from . import abi
from .abi import Event
from .history import NO_PRIVACY, History, Round, Terms
from .logs import Logs
from .results import Domain, Result
from .rpc import GAS_BATCH, ChainDown, Refused, Reorganised, Rpc
from .wallet import Wallet, balance_wei

ADMISSIONS = 200  # In one transaction, which stays under 15 million gas.
FINALIZE_GAS = 14_800  # For each of a thousand peers, enough to pay it and to slash it.
DEPLOYMENT_GAS = 6_500_000  # Enough for the largest contract that a chain takes.


class Contract:
    """An event counts, and a transaction is done, once `confirmations` blocks lie on top of its own."""

    def __init__(self, rpc: Rpc, address: str, confirmations: int = 0) -> None:
        if not re.fullmatch("(0[xX])?[0-9a-fA-F]{40}", address):
            raise BadInput(f"the contract's address should be 0x and 40 hexadecimal digits, not {address!r}.")
        self.rpc = rpc
        self.address: str = abi.checksummed(address)
        self.confirmations = confirmations
        self.logs = Logs(rpc, self.address, confirmations)
        self.domain = Domain(rpc.chain_id, self.address)
        self.written = (0, 0)
        """The position of the last event that this client caused."""

    @classmethod
    def deploy(
        cls,
        rpc: Rpc,
        owner: Wallet,
        terms: Terms,
        aggregators: Sequence[str],
        charter: str,
        model: str,
        confirmations: int = 0,
    ) -> Self:
        code = abi.deployment(terms, aggregators, cid.to_bytes(charter), cid.to_bytes(model))
        return cls(rpc, owner.send(None, code, 0, DEPLOYMENT_GAS, confirmations)["contractAddress"], confirmations)

    # Reading

    def read(self, function: str, *arguments: Any) -> tuple[Any, ...]:
        reply = self.rpc.call("eth_call", {"to": self.address, "data": abi.call(function, *arguments)}, "latest")
        return abi.returned(function, reply)

    @cached_property
    def first_block(self) -> int:
        try:
            return self.read("FIRST_BLOCK")[0]
        except ValueError:
            raise self._absent() from None
        except Refused as refusal:
            if "revert" in str(refusal):
                raise self._absent() from None
            raise ChainDown(f"the chain refuses to be read: {refusal}") from None

    def history(self, events: Callable[[], Iterable[Event]] | None = None) -> History:
        """From the confirmed events, or from those that `events` reads."""
        try:
            found = iter(events() if events else self.logs.stream(self.first_block, self.logs.confirmed()))
            if (first := next(found, None)) is None and self.confirmations:
                raise ChainDown(f"the contract at {self.address} does not have {self.confirmations} confirmations yet.")
            if first is None or first.name != "Created":
                raise self._absent()
            history = History(first)
            for event in found:
                history.apply(event)
        except (KeyError, ValueError):
            raise self._absent() from None
        return history

    def refresh(self, history: History) -> bool:
        """Bring a history up to date, and say whether it was not."""
        position = history.position
        for event in self.logs.stream(position[0], self.logs.confirmed()):
            history.apply(event)
        return history.position != position

    def snapshot(self, history: History | None = None) -> tuple[History, int]:
        """The history, new or brought up to date, and the balance in wei at its end, even while transactions go on."""
        history = history or self.history()
        while True:
            if self.confirmations:
                held_wei = self.rpc.number("eth_getBalance", self.address, hex(self.logs.confirmed()))
            else:  # The local chain keeps no earlier state.
                held_wei = balance_wei(self.rpc, self.address)
            if not self.refresh(history):
                return history, held_wei

    def gas(self, rounds: Sequence[Round]) -> list[int]:
        """What all of each round's transactions used."""
        sent = [transaction for each in rounds for transaction in each.transactions]
        if self.rpc.is_local:
            parts = (sent[start : start + GAS_BATCH] for start in range(0, len(sent), GAS_BATCH))
            amounts = [amount for part in parts for amount in self.rpc.call("fedledger_gasUsed", *part)]
        else:
            amounts = [r and int(r["gasUsed"], 16) for r in self.rpc.call_each("eth_getTransactionReceipt", sent)]
        if None in amounts:
            raise Reorganised(f"{self.rpc.url} no longer has the receipt of a transaction in the history.")
        used = iter(amounts)
        return [sum(next(used) for _ in each.transactions) for each in rounds]

    def _absent(self) -> BadInput:
        return BadInput(f"there is no fedledger contract at {self.address} on {self.rpc.url}.")

    # Writing. Each raises `Refused` if the contract does not allow it.

    def send(self, wallet: Wallet, function: str, *arguments: Any, value_wei: int = 0, gas: int | None = None) -> None:
        try:
            receipt = wallet.send(self.address, abi.call(function, *arguments), value_wei, gas, self.confirmations)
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

    def sit_out(self, peer: Wallet, number: int) -> None:
        self.send(peer, "sitOut", number, gas=100_000)

    def finalize(self, sender: Wallet, result: Result, signatures: Mapping[str, bytes]) -> None:
        ordered = [signatures[signer] for signer in sorted(signatures, key=str.lower)]
        ample = 400_000 + 40_000 * (len(result.scores) + len(result.penalties))
        gas = min(ample, FINALIZE_GAS * max(1000, len({peer for peer, _ in (*result.scores, *result.penalties)})))
        self.send(sender, "finalize", result.to_abi(), ordered, gas=gas)

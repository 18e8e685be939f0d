"""One account that signs and sends transactions, and sees each through to its confirmations."""

import re
import secrets
import threading
import time
from contextlib import suppress
from decimal import Decimal
from typing import Any

from eth_hash.auto import keccak

from ..common.errors import FedledgerError
from . import abi
from .rpc import ChainDown, Refused, Rpc
from .signing import Signer, signer_of, text_digest

POLL_S = 0.2
STUCK_S = 30
"""How long a transaction may wait for a block before its price is raised."""
MAX_MARKUP = 4
"""No offer is more than this many times the node's gas price."""
MINED_S = 600
BLOCK_S = 60
"""The longest that one confirmation is expected to take."""
RECEIPT_LAG_S = 5
LOCAL_TRIES = 20

_TAKEN_OR_CHEAP = re.compile(r"underpriced|already|known|replace|nonce too low|too low to|base ?fee|fee too low", re.I)

Receipt = dict[str, Any]


class NoFunds(FedledgerError):
    """The account cannot pay for a transaction."""


def new_key() -> str:
    return "0x" + secrets.token_hex(32)


def address_of(key: str) -> str:
    return Signer(key).address


def sign_text(key: str, text: str) -> str:
    return Signer(key).sign(text_digest(text)).hex()


def has_signed(address: str, text: str, signature: str) -> bool:
    try:
        return signer_of(text_digest(text), bytes.fromhex(signature)) == address
    except ValueError:
        return False


def balance_wei(rpc: Rpc, address: str) -> int:
    return rpc.number("eth_getBalance", address, "latest")


def patience_s(confirmations: int) -> float:
    return MINED_S + BLOCK_S * confirmations


class Wallet:
    def __init__(self, rpc: Rpc, key: str) -> None:
        self._rpc = rpc
        self._account = Signer(key)
        self._lock = threading.Lock()
        self._next: dict[str, int] | None = None
        self.address: str = self._account.address

    def send(
        self, to: str | None, data: str, value_wei: int = 0, gas: int | None = None, confirmations: int = 0
    ) -> Receipt:
        """The receipt of a transaction that succeeded, once `confirmations` blocks lie on top of its own.

        Giving `gas` saves the time of an estimate. After `ChainDown` the transaction may still be mined.
        """
        fields = {**({"to": to} if to else {}), "data": data}
        trial = {**fields, "from": self.address, "value": hex(value_wei)}
        try:
            # The odd gas keeps apart two processes that share a key and send the same thing at the same moment.
            limit = (gas or self._estimate(trial) * 5 // 4) + secrets.randbelow(4096)
            transaction = {**fields, "value": value_wei, "gas": limit, "chainId": self._rpc.chain_id}
            with self._lock:
                local = self._rpc.is_local and not confirmations
                receipt = self._send_local(transaction) if local else self._send(transaction, confirmations)
            if int(receipt["status"], 16) != 1:
                self._rpc.call("eth_call", trial, "latest")  # Raises with the reason, which a receipt lacks.
                raise Refused(f"transaction {receipt['transactionHash']} failed")
        except Refused as refusal:
            raise Refused(f"the chain refused a transaction: {abi.error(refusal.data) or refusal}") from None
        return receipt

    def transfer(self, to: str, amount_wei: int, confirmations: int = 0) -> Receipt:
        return self.send(abi.checksummed(to), "0x", amount_wei, confirmations=confirmations)

    def _estimate(self, trial: dict[str, Any]) -> int:
        with suppress(Refused):
            return self._rpc.number("eth_estimateGas", trial)
        try:
            # Some nodes count pending transactions by default, and those may never be mined.
            return self._rpc.number("eth_estimateGas", trial, "latest")
        except Refused as refusal:
            if abi.error(refusal.data) is None:
                _check_funds(self._rpc, self.address, max(1, int(trial["value"], 16)))
            raise

    def _send_local(self, transaction: dict[str, Any]) -> Receipt:
        """One round trip. The local chain mines at once and never takes a block back, so a nonce can be remembered."""
        terms, self._next = self._next or self._terms(), None
        for _ in range(LOCAL_TRIES):
            name, raw = _sign(self._account, transaction | terms)
            try:
                receipt = self._rpc.call("eth_sendRawTransactionSync", raw)
            except Refused:
                if not (receipt := self._rpc.call("eth_getTransactionReceipt", name)):  # A proxy may deliver it twice.
                    tried, terms = terms, self._terms()
                    if terms != tried:
                        continue
                    _check_funds(self._rpc, self.address, _cost_wei(transaction | terms))
                    raise
            self._next = terms | {"nonce": terms["nonce"] + 1}
            return receipt
        raise ChainDown(f"other processes keep using the key of {self.address}.")

    def _send(self, transaction: dict[str, Any], confirmations: int) -> Receipt:
        deadline = time.monotonic() + patience_s(confirmations)
        while True:
            if receipt := _Slot(self._rpc, self._account, transaction | self._terms()).fill(confirmations, deadline):
                return receipt

    def _terms(self) -> dict[str, int]:
        """Only the base fee is marked up. A node's price holds the last tips, so a markup on those would compound."""
        base_wei = int(self._rpc.call("eth_getBlockByNumber", "latest", False).get("baseFeePerGas") or "0x0", 16)
        price_wei = self._rpc.number("eth_gasPrice") + base_wei // 4
        return {"nonce": _mined_count(self._rpc, self.address), "gasPrice": price_wei}


class _Slot:
    """One transaction's offers for one nonce, of which at most one can be mined.

    The nonce is the first that is not mined. So what another process, or an earlier life of this one, has left pending
    is waited for, and outbid if it is stuck.
    """

    def __init__(self, rpc: Rpc, account: Signer, transaction: dict[str, Any]) -> None:
        self._rpc, self._account, self._transaction = rpc, account, transaction
        self._accepted: dict[str, str] = {}
        self._raise_at = time.monotonic() + STUCK_S

    def fill(self, confirmations: int, deadline: float) -> Receipt | None:
        """The confirmed receipt, or None if another transaction has taken the nonce for good."""
        lost: tuple[int, float] | None = None
        self._offer()
        while time.monotonic() < deadline:
            head = self._rpc.number("eth_blockNumber")
            if not self._is_used():
                lost = None
                self._press()
            elif not self._accepted:
                return None
            elif receipt := self._receipt():
                lost = None
                if not confirmations or head >= int(receipt["blockNumber"], 16) + confirmations:
                    return receipt
            else:  # A receipt may be late, and a reorganisation may yet prefer our offer.
                lost = lost or (head + confirmations, time.monotonic() + RECEIPT_LAG_S)
                if head >= lost[0] and time.monotonic() > lost[1]:
                    return None
            time.sleep(POLL_S)
        raise ChainDown(
            f"transaction {self._transaction['nonce']} of {self._account.address} was not mined with {confirmations} "
            f"confirmations in {patience_s(confirmations):g} s. Is the chain making blocks? It may still be mined."
        )

    def _is_used(self) -> bool:
        return _mined_count(self._rpc, self._account.address) > self._transaction["nonce"]

    def _receipt(self) -> Receipt | None:
        receipts = (self._rpc.call("eth_getTransactionReceipt", name) for name in reversed(self._accepted))
        return next((receipt for receipt in receipts if receipt and receipt["blockNumber"]), None)

    def _press(self) -> None:
        """Offer more if the transaction is stuck, or the same again if the node has forgotten it."""
        if time.monotonic() > self._raise_at:
            self._raise_at = time.monotonic() + STUCK_S
            market = self._rpc.number("eth_gasPrice")
            price = _raised(max(market, self._transaction["gasPrice"]))
            if price <= MAX_MARKUP * max(1, market):
                self._transaction["gasPrice"] = price
            self._offer()
        elif (last := next(reversed(self._accepted), None)) and not self._rpc.call("eth_getTransactionByHash", last):
            with suppress(Refused):  # A rival holds the nonce, or the price has become too low.
                self._rpc.call("eth_sendRawTransaction", self._accepted[last])

    def _offer(self) -> None:
        name, raw = _sign(self._account, self._transaction)
        try:
            self._rpc.call("eth_sendRawTransaction", raw)
            self._accepted[name] = raw
        except Refused as refusal:
            if self._rpc.call("eth_getTransactionByHash", name):  # A proxy has delivered it twice.
                self._accepted[name] = raw
            elif not (self._accepted or self._is_used()):
                _check_funds(self._rpc, self._account.address, _cost_wei(self._transaction))
                if not _TAKEN_OR_CHEAP.search(str(refusal)):
                    raise


def _sign(account: Signer, transaction: Any) -> tuple[str, str]:
    """A signed transaction's hash and bytes."""
    raw = account.transaction(transaction)
    return "0x" + keccak(raw).hex(), "0x" + raw.hex()


def _mined_count(rpc: Rpc, address: str) -> int:
    return rpc.number("eth_getTransactionCount", address, "latest")


def _raised(price_wei: int) -> int:
    """A quarter more. Nodes want a tenth more for a replacement."""
    return price_wei * 5 // 4 + 1


def _cost_wei(transaction: dict[str, Any]) -> int:
    return transaction["value"] + transaction["gas"] * transaction["gasPrice"]


def _check_funds(rpc: Rpc, address: str, needed_wei: int) -> None:
    if (held_wei := balance_wei(rpc, address)) < needed_wei:
        held, needed = (f"{Decimal(wei).scaleb(-18).normalize():f}" for wei in (held_wei, needed_wei))
        raise NoFunds(f"{address} lacks funds: it has {held} ether, and needs at least {needed}. Send it more.")

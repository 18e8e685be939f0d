"""One account that signs and sends transactions."""

import secrets
import time
from typing import Any

from eth_account import Account

from . import abi
from .rpc import Refused, Rpc

PRICE_AGE_S = 30


def new_key() -> str:
    return "0x" + secrets.token_hex(32)


def address_of(key: str) -> str:
    return Account.from_key(key).address


class Wallet:
    def __init__(self, rpc: Rpc, key: str) -> None:
        self._rpc = rpc
        self._account = Account.from_key(key)
        self._known: dict[str, int] = {}
        self._known_until = 0.0
        self.address: str = self._account.address

    def send(self, to: str | None, data: str, value_wei: int = 0, gas: int | None = None) -> dict[str, Any]:
        """The receipt of a transaction that succeeded. Giving `gas` saves the time of an estimate."""
        trial = {"from": self.address, "to": to, "data": data, "value": hex(value_wei)}
        try:
            limit = gas or int(self._rpc.call("eth_estimateGas", trial), 16) * 5 // 4
            receipt = self._send({**({"to": to} if to else {}), "data": data, "value": value_wei, "gas": limit})
            if receipt["status"] != "0x1":
                self._rpc.call("eth_call", trial, "latest")  # Raises with the reason, which a receipt lacks.
                raise Refused(f"transaction {receipt['transactionHash']} failed")
        except Refused as refusal:
            raise Refused(f"the chain refused a transaction: {abi.error(refusal.data) or refusal}") from None
        return receipt

    def _send(self, transaction: dict[str, Any]) -> dict[str, Any]:
        if time.monotonic() > self._known_until:
            self._known = {
                "chainId": int(self._rpc.call("eth_chainId"), 16),
                "nonce": int(self._rpc.call("eth_getTransactionCount", self.address, "latest"), 16),
                "gasPrice": 2 * int(self._rpc.call("eth_gasPrice"), 16),
            }
            self._known_until = time.monotonic() + PRICE_AGE_S
        signed = self._account.sign_transaction({**transaction, **self._known})
        known_until, self._known_until = self._known_until, 0.0  # After a failure, the nonce is not known.
        receipt = self._rpc.call("eth_sendRawTransactionSync", signed.raw_transaction.to_0x_hex())
        self._known["nonce"] += 1
        self._known_until = known_until
        return receipt

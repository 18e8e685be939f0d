"""Ethereum's signatures. eth_account gives the same bytes, but takes half a second to import."""

from typing import Any

import rlp
from eth_hash.auto import keccak
from eth_keys.datatypes import PrivateKey, Signature
from eth_keys.exceptions import BadSignature
from eth_utils.exceptions import ValidationError


class Signer:
    def __init__(self, key: str) -> None:
        self._key = PrivateKey(_raw(key))
        self.address: str = self._key.public_key.to_checksum_address()

    def sign(self, digest: bytes) -> bytes:
        """r, s, and a v of 27 or 28."""
        signature = self._key.sign_msg_hash(digest).to_bytes()
        return signature[:64] + bytes([27 + signature[64]])

    def transaction(self, fields: dict[str, Any]) -> bytes:
        """A legacy transaction that is bound to its chain (EIP-155). Without `to` it deploys a contract."""
        to, data, chain = _raw(fields.get("to", "")), _raw(fields["data"]), fields["chainId"]
        body = [fields["nonce"], fields["gasPrice"], fields["gas"], to, fields["value"], data]
        v, r, s = self._key.sign_msg_hash(keccak(rlp.encode([*body, chain, 0, 0]))).vrs
        return bytes(rlp.encode([*body, 35 + 2 * chain + v, r, s]))


def signer_of(digest: bytes, signature: bytes) -> str | None:
    """Who signed, or None if `ecrecover` would not take the signature."""
    if len(signature) != 65 or signature[64] not in (27, 28):
        return None
    try:
        parsed = Signature(signature[:64] + bytes([signature[64] - 27]))
        return parsed.recover_public_key_from_msg_hash(digest).to_checksum_address()
    except (BadSignature, ValidationError, ValueError):
        return None


def text_digest(text: str) -> bytes:
    """What `personal_sign` signs (EIP-191)."""
    data = text.encode()
    return keccak(b"\x19Ethereum Signed Message:\n%d%b" % (len(data), data))


def _raw(text: str) -> bytes:
    return bytes.fromhex(text.removeprefix("0x"))

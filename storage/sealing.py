"""Files that only the holder of one key can read, in the age format. A sealed file does not say who sealed it."""

from collections.abc import Callable
from io import BytesIO
from typing import Any

import pyrage

from ..common.errors import BadInput
from ..common.files import Unreadable

_age: Any = pyrage  # A compiled module without type information.

# One reader takes under 400 bytes. The time that age needs to parse a header grows with the square of its length.
_MAX_HEADER_BYTES = 1024


def new_key() -> str:
    return str(_age.x25519.Identity.generate())


def recipient_of(key: str) -> str:
    """The public half of a key."""
    return str(_identity(key).to_public())


def seal(data: bytes, recipient: str) -> bytes:
    try:
        reader = _age.x25519.Recipient.from_str(recipient)
    except _age.RecipientError:
        raise BadInput("The reader is not an age recipient, which starts with age1.") from None
    return _through(_age.encrypt_io, data, reader)


def unseal(data: bytes, key: str) -> bytes:
    identity = _identity(key)
    end = data.find(b"\n--- ", 0, _MAX_HEADER_BYTES)
    if end < 0 or data.find(b"\n", end + 1, _MAX_HEADER_BYTES) < 0:
        raise Unreadable("The file cannot be unsealed: it has no age header, or one that is too long.")
    try:
        return _through(_age.decrypt_io, data, identity)
    except (_age.DecryptError, OSError) as error:
        raise Unreadable(f"The file cannot be unsealed: {error}") from None


def _through(stream: Callable[..., None], data: bytes, key: Any) -> bytes:
    """pyrage's calls on bytes hold one more copy of the file than its streams do."""
    stream(BytesIO(data), output := BytesIO(), [key])
    return output.getvalue()


def _identity(key: str) -> Any:
    try:
        return _age.x25519.Identity.from_str(key)
    except _age.IdentityError:
        raise BadInput("The reader key is not an age secret key, which starts with AGE-SECRET-KEY-1.") from None

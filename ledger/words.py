"""Solidity's ABI encoding, with a reader and a writer built once for each type.

Every node decodes every event. eth_abi, which the tests compare this with, is slow at that and slow to import.
Both directions raise `ValueError`.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from eth_hash.auto import keccak

WORD = 32


class Layout(NamedTuple):
    name: str
    size: int | None
    """In bytes. None is a size that varies, and such a value is reached through an offset."""
    read: Callable[[bytes, int], Any]
    write: Callable[[Any], bytes]


@lru_cache(maxsize=2**14)
def checksummed(address: str) -> str:
    """With the capitals of EIP-55."""
    if not re.fullmatch("(0[xX])?[0-9a-fA-F]{40}", address):
        raise ValueError(f"{address!r} is not an address")
    digits = address[-40:].lower()
    marks = keccak(digits.encode()).hex()
    return "0x" + "".join(digit.upper() if mark > "7" else digit for digit, mark in zip(digits, marks, strict=False))


def tuple_of(fields: Sequence[dict[str, Any]]) -> Layout:
    """From the inputs, outputs or components of an entry in a contract's ABI."""
    parts = list(map(_layout, fields))
    *starts, head = accumulate((part.size or WORD for part in parts), initial=0)
    steps = [(part.read, start, part.size) for part, start in zip(parts, starts, strict=True)]

    def read(data: bytes, at: int) -> tuple[Any, ...]:
        if at + head > len(data):
            raise _short()
        return tuple([get(data, at + (start if size else _number(data, at + start))) for get, start, size in steps])

    size = head if all(part.size for part in parts) else None
    return Layout(f"({','.join(part.name for part in parts)})", size, read, lambda values: _join(parts, values, head))


def _layout(field: dict[str, Any]) -> Layout:
    kind: str = field["type"]
    if kind.endswith("[]"):
        return _array(_layout(field | {"type": kind[:-2]}))
    if kind == "tuple":
        return tuple_of(field["components"])
    if found := re.fullmatch(r"(u?)int(\d+)", kind):
        return _integer(kind, int(found[2]), signed=not found[1])
    return _PLAIN[kind]


def _array(item: Layout) -> Layout:
    step = item.size or WORD

    def read(data: bytes, at: int) -> tuple[Any, ...]:
        first = at + WORD
        if (end := first + step * _number(data, at)) > len(data):
            raise _short()
        return tuple([item.read(data, i if item.size else first + _number(data, i)) for i in range(first, end, step)])

    def write(values: Sequence[Any]) -> bytes:
        return len(values).to_bytes(WORD) + _join([item] * len(values), values, step * len(values))

    return Layout(f"{item.name}[]", None, read, write)


def _join(parts: Sequence[Layout], values: Sequence[Any], offset: int) -> bytes:
    heads, tails = [], []
    for part, value in zip(parts, values, strict=True):
        written = part.write(value)
        if part.size:
            heads.append(written)
        else:
            heads.append(offset.to_bytes(WORD))
            tails.append(written)
            offset += len(written)
    return b"".join(heads + tails)


def _integer(name: str, bits: int, signed: bool) -> Layout:
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1)) if signed else (0, 2**bits)

    def read(data: bytes, at: int) -> int:
        if not low <= (value := int.from_bytes(data[at : at + WORD], signed=signed)) < high:
            raise ValueError(f"{value} is no {name}")
        return value

    def write(value: int) -> bytes:
        if not (isinstance(value, int) and low <= value < high):
            raise ValueError(f"{value!r} is no {name}")
        return value.to_bytes(WORD, signed=signed)

    return Layout(name, WORD, read, write)


def _number(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + WORD])


def _read_bytes(data: bytes, at: int) -> bytes:
    if (end := at + WORD + _number(data, at)) > len(data):
        raise _short()
    return data[at + WORD : end]


def _write_bytes(value: bytes) -> bytes:
    return len(value).to_bytes(WORD) + value + bytes(-len(value) % WORD)


def _write_word(value: bytes) -> bytes:
    if len(value) != WORD:
        raise ValueError(f"{value!r} is no bytes32")
    return value


def _short() -> ValueError:
    return ValueError("the data ends before its values do")


_BIT = _integer("bool", 1, signed=False)
_PLAIN = {
    layout.name: layout
    for layout in (
        Layout(
            "address",
            WORD,
            lambda data, at: checksummed(data[at + 12 : at + WORD].hex()),
            lambda value: bytes(12) + bytes.fromhex(checksummed(value)[2:]),
        ),
        Layout("bool", WORD, lambda data, at: bool(_BIT.read(data, at)), _BIT.write),
        Layout("bytes32", WORD, lambda data, at: data[at : at + WORD], _write_word),
        Layout("bytes", None, _read_bytes, _write_bytes),
        # Solidity does not check that a string is UTF-8, and one bad name must not make the history unreadable.
        Layout(
            "string",
            None,
            lambda data, at: _read_bytes(data, at).decode(errors="replace"),
            lambda value: _write_bytes(value.encode()),
        ),
    )
}

"""The compiled contract, and its calls, errors and events as bytes."""

import json
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from eth_abi.abi import decode, encode
from eth_utils.abi import abi_to_signature, get_abi_input_types, get_abi_output_types
from eth_utils.address import to_checksum_address
from eth_utils.crypto import keccak

_COMPILED = json.loads((files("fedledger.ledger") / "Federation.json").read_bytes())
BYTECODE: str = _COMPILED["bytecode"]
_ENTRIES = {(entry["type"], entry.get("name")): entry for entry in _COMPILED["abi"]}


def _by_hash(kind: str, length: int) -> dict[str, Any]:
    entries = (entry for entry in _COMPILED["abi"] if entry["type"] == kind)
    return {"0x" + keccak(text=abi_to_signature(entry))[:length].hex(): entry for entry in entries}


_EVENTS, _ERRORS = _by_hash("event", 32), _by_hash("error", 4)
_SELECTORS = {entry["name"]: selector for selector, entry in _by_hash("function", 4).items()}

checksummed = cache(to_checksum_address)


@dataclass(frozen=True, slots=True)
class Event:
    name: str
    values: dict[str, Any]
    """By their names in Solidity. A struct is a tuple."""
    position: tuple[int, int]
    transaction: str


def deployment(*arguments: Any) -> str:
    return BYTECODE + encode(get_abi_input_types(_ENTRIES["constructor", None]), arguments).hex()


def call(function: str, *arguments: Any) -> str:
    return _SELECTORS[function] + encode(get_abi_input_types(_ENTRIES["function", function]), arguments).hex()


def returned(function: str, data: str) -> tuple[Any, ...]:
    return decode(get_abi_output_types(_ENTRIES["function", function]), bytes.fromhex(data[2:]))


def error(data: object) -> str | None:
    """A revert's data as `Name(values)`, if it is one of the contract's errors."""
    if isinstance(data, dict):  # As Ganache and Hardhat wrap it.
        data = data.get("result") or data.get("data")
    if not isinstance(data, str) or (entry := _ERRORS.get(data[:10])) is None:
        return None
    return f"{entry['name']}({', '.join(map(str, decode(get_abi_input_types(entry), bytes.fromhex(data[10:]))))})"


def event(log: dict[str, Any]) -> Event:
    name, fields, indexed, others = _layout(log["topics"][0])
    topics = bytes.fromhex("".join(topic[2:] for topic in log["topics"][1:]))
    values = (*decode(indexed, topics), *decode(others, bytes.fromhex(log["data"][2:])))
    named = dict(zip(fields, map(_readable, [*indexed, *others], values), strict=True))
    return Event(name, named, position(log), log["transactionHash"])


def position(log: dict[str, Any]) -> tuple[int, int]:
    return int(log["blockNumber"], 16), int(log["logIndex"], 16)


@cache
def _layout(topic: str) -> tuple[str, list[str], list[str], list[str]]:
    """An event's name, its fields with the indexed ones first, and the types of both kinds."""
    entry = _EVENTS[topic]
    fields = sorted(zip(entry["inputs"], get_abi_input_types(entry), strict=True), key=lambda f: not f[0]["indexed"])
    # Solidity does not check that a string is UTF-8, and one bad name must not make the history unreadable.
    kinds = ["bytes" if kind == "string" else kind for _, kind in fields]
    count = sum(field["indexed"] for field, _ in fields)
    return entry["name"], [field["name"] for field, _ in fields], kinds[:count], kinds[count:]


def _readable(kind: str, value: Any) -> Any:
    return checksummed(value) if kind == "address" else value

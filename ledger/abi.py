"""The compiled contract, and its calls, errors and events as bytes."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from .words import Layout, keccak, tuple_of
from .words import checksummed as checksummed

_COMPILED = json.loads(Path(__file__).with_name("Federation.json").read_bytes())
BYTECODE: str = _COMPILED["bytecode"]
_ENTRIES = {(entry["type"], entry.get("name")): entry for entry in _COMPILED["abi"]}
EVENTS = [name for kind, name in _ENTRIES if kind == "event"]


class Event(NamedTuple):
    name: str
    values: dict[str, Any]
    """By their names in Solidity. A struct or an array is a tuple."""
    position: tuple[int, int]
    transaction: str


def deployment(*arguments: Any) -> str:
    return BYTECODE + _layout("constructor", None).write(arguments).hex()


def call(function: str, *arguments: Any) -> str:
    return _hash("function", function)[:10] + _layout("function", function).write(arguments).hex()


def returned(function: str, data: str) -> tuple[Any, ...]:
    """Raises `ValueError` if the data is not what the function returns."""
    return _layout("function", function, "outputs").read(bytes.fromhex(data[2:]), 0)


def error(data: object) -> str | None:
    """A revert's data as `Name(values)`, if it is one of the contract's errors."""
    if isinstance(data, dict):  # As Ganache and Hardhat wrap it.
        data = data.get("result") or data.get("data")
    for kind, name in _ENTRIES:
        if kind == "error" and isinstance(data, str) and data[:10] == _hash(kind, name)[:10]:
            with suppress(ValueError):
                return f"{name}({', '.join(map(str, _layout(kind, name).read(bytes.fromhex(data[10:]), 0)))})"
    return None


def event(log: dict[str, Any]) -> Event:
    """Raises `ValueError` if the log is none of the contract's events."""
    topics = log["topics"]
    name, fields, indexed, others = _event(topics[0] if topics else "")
    words = bytes.fromhex("".join(topics[1:]).replace("0x", ""))
    values = indexed.read(words, 0) + others.read(bytes.fromhex(log["data"][2:]), 0)
    return Event(name, dict(zip(fields, values, strict=True)), position(log), log["transactionHash"])


def position(log: dict[str, Any]) -> tuple[int, int]:
    return int(log["blockNumber"], 16), int(log["logIndex"], 16)


def topic(name: str) -> str:
    """The first topic of an event's logs."""
    return _hash("event", name)


@cache
def _layout(kind: str, name: str | None, side: str = "inputs") -> Layout:
    return tuple_of(_ENTRIES[kind, name][side])


@cache
def _hash(kind: str, name: str) -> str:
    return "0x" + keccak(f"{name}{_layout(kind, name).name}".encode()).hex()


@cache
def _event(first_topic: str) -> tuple[str, list[str], Layout, Layout]:
    """An event's name, its fields with the indexed ones first, and the layouts of both kinds."""
    for name in EVENTS:
        if topic(name) == first_topic:
            fields = _ENTRIES["event", name]["inputs"]
            indexed, others = ([field for field in fields if field["indexed"] == kind] for kind in (True, False))
            return name, [field["name"] for field in indexed + others], tuple_of(indexed), tuple_of(others)
    raise ValueError(f"the contract has no event with the topic {first_topic!r}")

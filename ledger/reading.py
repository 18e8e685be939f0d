"""The JSON-RPC methods that the local chain answers from its archive, since Anvil keeps no past."""

import re
from typing import Any

from pydantic_core import to_json

from .archive import Archive, Json
from .rpc import GAS_BATCH, Refused

MAX_CHOICES = 1000
"""For the address of a log, and for each of its topics."""


def archived(archive: Archive, method: str, params: list[Any]) -> bytes | None:
    """The result as JSON, or None if the call is one for Anvil."""
    match method, params:
        case "eth_blockNumber", _:
            return to_json(hex(archive.head))
        case "eth_getBlockByNumber", ["pending", *_]:
            return None
        case "eth_getBlockByNumber", [number, bool(full)]:
            return to_json(_block(archive.find("number", _number(archive, number)), full))
        case "eth_getBlockByHash", [name, bool(full)]:
            return to_json(_block(archive.find("hash", _hex(name, 32)), full))
        case "eth_getTransactionByHash", [name]:
            return to_json((found := archive.find("sent", _hex(name, 32))) and found[0]["transactions"][0])
        case "eth_getTransactionReceipt", [name]:
            return to_json((found := archive.find("sent", _hex(name, 32))) and found[1])
        case "fedledger_gasUsed", names if len(names) <= GAS_BATCH:
            return to_json([archive.gas(_hex(name, 32)) for name in names])
        case "eth_getLogs", [dict(query)]:
            return _logs(archive, query)
    if method.startswith(("eth_getBlock", "eth_getTransactionBy", "eth_getTransactionReceipt", "eth_getLogs", "fed")):
        raise Refused(f"{method} does not take these parameters")
    return None


def _block(found: tuple[Json, Json | None] | None, full: bool) -> Json | None:
    if not found or full:
        return found and found[0]
    return found[0] | {"transactions": [transaction["hash"] for transaction in found[0]["transactions"]]}


def _logs(archive: Archive, query: Json) -> bytes:
    if name := query.get("blockHash"):
        if not (found := archive.find("hash", _hex(name, 32))):
            raise Refused(f"there is no block {name}")
        first = last = int(found[0]["number"], 16)
    else:
        first, last = (_number(archive, query.get(end) or "latest") for end in ("fromBlock", "toBlock"))
    if not isinstance(topics := query.get("topics") or [], list) or len(topics) > 4:
        raise Refused("a log has a list of at most 4 topics")
    return archive.logs(first, last, _choices(query.get("address"), 20), [_choices(each, 32) for each in topics])


def _choices(given: Any, size: int) -> list[str]:
    choices = given if isinstance(given, list) else [given]
    if len(choices) > MAX_CHOICES:
        raise Refused(f"a filter takes at most {MAX_CHOICES:,} values for one field")
    return [] if None in choices else [_hex(choice, size) for choice in choices]


def _number(archive: Archive, tag: Any) -> int:
    if tag in ("latest", "pending", "safe", "finalized"):  # No block is ever taken back.
        return archive.head
    if tag == "earliest":
        return 0
    if not isinstance(tag, str) or not re.fullmatch("0x[0-9a-fA-F]{1,16}", tag):
        raise Refused(f"{tag!r:.80} is not a block's number")
    return min(int(tag, 16), archive.head + 1)


def _hex(text: Any, size: int) -> str:
    if not isinstance(text, str) or len(text) != 2 + 2 * size or not re.fullmatch("0x[0-9a-fA-F]*", text):
        raise Refused(f"{text!r:.80} is not 0x and {2 * size} hexadecimal digits")
    return text

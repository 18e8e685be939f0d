"""Content identifiers: CIDv1 in base32 in Python, and 36 raw bytes on the chain.

A file of our kind is what Kubo makes with SHA-256, raw leaves of `CHUNK_BYTES`, and a balanced tree of UnixFS nodes
with up to `MAX_LINKS` children each. Its bytes therefore decide its CID.
"""

import base64
import hashlib
import re
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Annotated, NamedTuple

from pydantic import StringConstraints

CHUNK_BYTES = 2**20
MAX_LINKS = 174

# Version 1, the codec (raw or dag-pb), SHA-256, and the length of the digest.
LEAF = b"\x01\x55\x12\x20"
NODE = b"\x01\x70\x12\x20"

# 36 bytes fill 57 letters and three bits of the last, whose other two bits are zero.
_PATTERN = "b[a-z2-7]{57}[aeimquy4]"
_PAIRS = list(map("".join, product("abcdefghijklmnopqrstuvwxyz234567", repeat=2)))
_LINK = re.compile(rb"\x12.\x0a\x24(.{36})\x12\x00\x18", re.DOTALL)

Cid = Annotated[str, StringConstraints(pattern=f"^{_PATTERN}$")]


def to_bytes(cid: str) -> bytes:
    if not re.fullmatch(_PATTERN, cid):
        raise ValueError(f"{cid!r} is not a CID of 36 bytes in base32")
    return base64.b32decode(cid[1:].upper() + "======")


def from_bytes(raw: bytes) -> str:
    """The inverse of `to_bytes`, for any 36 bytes, whether or not they could name a file."""
    if len(raw) != 36:
        raise ValueError(f"a CID has 36 bytes, not {len(raw)}")
    bits = int.from_bytes(raw) << 2  # Two letters at a time, since every node converts every submission's CID.
    return "b" + "".join([_PAIRS[bits >> shift & 1023] for shift in range(280, -1, -10)])


def name_of(block: bytes | memoryview, kind: bytes) -> bytes:
    """The raw CID of one block, as a LEAF or a NODE."""
    return kind + hashlib.sha256(block).digest()


def children_of(node: bytes) -> list[bytes]:
    """The raw CIDs that a node links to. Only `root_of` can say whether the node belongs to a file of our kind."""
    return _LINK.findall(node)


def cid_of(data: bytes, chunk_bytes: int = CHUNK_BYTES) -> str:
    """The CID that Kubo gives to `data`."""
    view = memoryview(data)
    chunks = (view[start : start + chunk_bytes] for start in range(0, len(data) or 1, chunk_bytes))
    return root_of((name_of(chunk, LEAF), len(chunk)) for chunk in chunks)


def root_of(leaves: Iterable[tuple[bytes, int]]) -> str:
    """The CID of the tree over leaves with these raw CIDs and lengths."""
    level = [_Tree(name, size, size) for name, size in leaves]
    while len(level) > 1:
        level = [_parent(level[start : start + MAX_LINKS]) for start in range(0, len(level), MAX_LINKS)]
    return from_bytes(level[0].name)


class _Tree(NamedTuple):
    name: bytes
    file_bytes: int
    block_bytes: int


def _parent(children: Sequence[_Tree]) -> _Tree:
    """A dag-pb node: links (hash, name, size), then UnixFS data (type 2 for a file, its size, each child's size)."""
    file_bytes = sum(child.file_bytes for child in children)
    links = (_field(2, _field(1, child.name) + _field(2, b"") + _field(3, child.block_bytes)) for child in children)
    unixfs = _field(1, 2) + _field(3, file_bytes) + b"".join(_field(4, child.file_bytes) for child in children)
    node = b"".join(links) + _field(1, unixfs)
    return _Tree(name_of(node, NODE), file_bytes, len(node) + sum(child.block_bytes for child in children))


def _field(number: int, value: int | bytes) -> bytes:
    """One field of a protocol buffer."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)

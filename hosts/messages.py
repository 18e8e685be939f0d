"""What passes between the owner and a member: the invite, and the documents at the gateway's desk."""

import hashlib
from typing import Annotated, Literal

from pydantic import Field

from ..common.files import Data, Document
from ..plan import Plan

Role = Literal["owner", "peer", "aggregator", "auditor"]


def digest(token: str) -> str:
    """The owner stores only this of a token."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Invite(Document):
    what = "the invite"
    name: str
    role: Role
    gateway: str = Field(pattern="^https://")
    certificate: str
    token: str = Field(pattern="^[0-9a-f]{64}$")
    """Good for one claim."""
    plan: Plan
    records: int | None
    """The most that a peer's updates count for."""


class Place(Data):
    """Where an aggregator speaks Raft. Its IPFS node listens on the next port."""

    host: str = Field(pattern=r"^[A-Za-z0-9._-]{1,253}$")
    port: int = Field(ge=1, le=65534)
    node_id: str = Field(pattern="^[A-Za-z0-9]{1,128}$")


class Claim(Document):
    """The public halves of the keys that a member has made."""

    what = "the claim"
    address: str = Field(pattern="^0x[0-9a-fA-F]{40}$")
    recipient: str = Field(pattern="^age1[a-z0-9]{58}$")
    token_digest: str = Field(pattern="^[0-9a-f]{64}$")
    signature: str = Field(pattern="^[0-9a-f]{130}$")
    """Of the token's digest, by the address."""
    records: Annotated[int, Field(ge=1, lt=2**32)] | None = None
    place: Place | None = None


class Listing(Data):
    name: str
    role: Role
    address: str | None
    up: bool
    leading: bool


class Secrets(Document):
    """Sealed to one aggregator or auditor."""

    what = "the sealed part of the welcome"
    reader_keys: str
    raft: str | None = None
    swarm: str | None = None
    owner: Place | None = None
    """Only its IPFS node listens."""
    replicas: dict[str, Place] = Field(default_factory=dict)


class Welcome(Document):
    what = "the gateway's welcome"
    contract: str | None
    confirmations: int
    secrets: str | None = None
    """In hexadecimal."""


class Heartbeat(Document):
    what = "a heartbeat"
    leading: bool


class Directory(Document):
    what = "the gateway's list of members"
    members: list[Listing]

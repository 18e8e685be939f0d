"""The owner's records: its settings and secrets, and each invitation with the claim on it."""

import secrets
import time
from decimal import Decimal
from pathlib import Path

from filelock import FileLock

from ..common.errors import BadInput
from ..common.files import Document, write
from ..ledger.abi import checksummed
from ..ledger.wallet import has_signed
from .member import Member
from .messages import Claim, Invite, Role, digest

MAX_NAME_BYTES = 64
SETTLED_S = 2  # A file system's clock can be this coarse.


class Settings(Document):
    what = "the owner's settings.json"
    hosts: list[str]
    port: int
    replicas: int
    start_with: int | None
    rpc: str | None
    confirmations: int
    ipfs: str | None
    swarm_key: Path | None
    swarm: tuple[str, int]


class Vault(Document):
    what = "the owner's vault.json"
    reader_keys: list[str]
    raft: str
    swarm: str


class Deployed(Document):
    what = "the owner's deployed.json"
    contract: str


class Invitation(Document):
    what = "an invitation"
    name: str
    role: Role
    records: int | None
    funds: Decimal | None
    """What the owner sends to the member. By default, its stake and gas."""
    token_digest: str
    order: int
    claim: Claim | None = None


class Registry:
    """The owner's commands and its node share it through the owner's folder."""

    def __init__(self, owner: Member) -> None:
        self.owner = owner
        self._folder = owner.path / "invitations"
        self._lock = FileLock(owner.path / "invitations.lock")
        self._read: list[Invitation] = []
        self._read_at = 0.0
        self.settings = Settings.decode((owner.path / "settings.json").read_bytes())

    @property
    def vault(self) -> Vault:
        return Vault.decode((self.owner.path / "vault.json").read_bytes())

    @property
    def contract(self) -> str | None:
        return deployed.contract if (deployed := self.owner.load("deployed.json", Deployed)) else None

    def invitations(self) -> list[Invitation]:
        """In the order in which they were made. Every request asks, so they are read only after a change."""
        if self._folder.stat().st_mtime > self._read_at - SETTLED_S:
            with self._lock:
                read_at, paths = time.time(), self._folder.glob("[!.]*.json")
                self._read = sorted((Invitation.decode(p.read_bytes()) for p in paths), key=lambda each: each.order)
                self._read_at = read_at
        return self._read

    def joined(self, role: Role | None = None) -> list[tuple[Invitation, Claim]]:
        return [(each, each.claim) for each in self.invitations() if each.claim and role in (None, each.role)]

    def invite(self, name: str, role: Role, records: int | None, funds: Decimal | None) -> Invite:
        """A new invite, which voids an unclaimed one for the same name."""
        name, token, identity = name.strip(), secrets.token_hex(32), self.owner.identity
        if not (name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES) or name.lower().startswith("0x"):
            raise BadInput(f"a name is 1 to {MAX_NAME_BYTES} bytes of printable text, and does not start with 0x.")
        if (role == "peer") != (records is not None):
            raise BadInput("a peer, and only a peer, needs --records: the most records that it may claim.")
        with self._lock:
            if name.casefold() in (identity.name.casefold(), *(each.name.casefold() for each, _ in self.joined())):
                raise BadInput(f"{name} has joined already. Choose another name.")
            peers = sum(each.role == "peer" and each.name.casefold() != name.casefold() for each in self.invitations())
            if role == "peer" and peers >= (most := identity.plan.aggregation.most_peers):
                scorer = identity.plan.aggregation.scorer
                raise BadInput(f'the scorer "{scorer}" takes at most {most} peers, and as many are invited.')
            order = max((each.order for each in self.invitations()), default=0) + 1
            self._save(
                Invitation(name=name, role=role, records=records, funds=funds, token_digest=digest(token), order=order)
            )
        certificate = self.owner.access.certificate.read_text()
        gateway = f"https://{self.settings.hosts[0]}:{self.settings.port}"
        return Invite(
            name=name,
            role=role,
            gateway=gateway,
            certificate=certificate,
            token=token,
            plan=identity.plan,
            records=records,
        )

    def claim(self, name: str, claim: Claim) -> None:
        claim = claim.model_copy(update={"address": checksummed(claim.address)})
        if not has_signed(claim.address, claim.token_digest, claim.signature):
            raise BadInput(f"the claim is not signed by {claim.address}.")
        with self._lock:
            invitation = self.find(name)
            others = [other for _, other in self.joined()]
            if invitation.claim:
                raise BadInput(f"the invite for {name} has been used.")
            if (invitation.role == "peer", invitation.role == "aggregator") != (bool(claim.records), bool(claim.place)):
                raise BadInput(f"the claim does not fit the role {invitation.role}.")
            if claim.address in (self.owner.address, *(o.address for o in others)):
                raise BadInput(f"the address {claim.address} is taken.")
            if claim.token_digest in (digest(self.owner.identity.token), *(o.token_digest for o in others)):
                raise BadInput("that token is taken.")
            if (new := claim.place) and any(
                o.place and o.place.host == new.host and abs(o.place.port - new.port) < 2 for o in others
            ):
                raise BadInput(
                    f"another aggregator uses port {new.port} or {new.port + 1} of {new.host}. Give another --port."
                )
            self._save(invitation.model_copy(update={"claim": claim}))

    def find(self, name: str) -> Invitation:
        try:
            return Invitation.decode(self._path(name).read_bytes())
        except FileNotFoundError:
            raise BadInput(f"nobody called {name!r} has been invited.") from None

    def revoke(self, name: str) -> None:
        with self._lock:
            self._path(name).unlink()

    def _save(self, invitation: Invitation) -> None:
        write(self._path(invitation.name), invitation.encode())

    def _path(self, name: str) -> Path:
        return self._folder / f"{digest(name.strip().casefold())[:32]}.json"

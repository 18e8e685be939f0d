"""Makes a member's folder: the owner's from a plan, and any other from an invite."""

import math
import secrets
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from ..common.access import Access
from ..common.errors import BadInput
from ..common.files import Unreadable, make_private, write
from ..ledger.rpc import ChainDown
from ..ledger.wallet import new_key, sign_text
from ..network import programs
from ..plan import Plan
from ..storage import sealing
from ..storage.local import new_swarm_key, node_id
from .member import Identity, Member, Source, Unknown, ask
from .messages import Claim, Invite, Place, Role, Welcome, digest
from .registry import Registry, Settings, Vault
from .tls import make_certificate

MAX_INVITE_BYTES = 100_000


@dataclass(frozen=True)
class Joined:
    name: str
    role: str
    address: str
    records: int | None = None
    spent: float | None = None
    """For a peer: its data set's epsilon so far, the plan's, both, its ceiling and the rest. None is unbounded."""
    asked: float | None = None
    after: float | None = None
    ceiling: float | None = None
    left: float | None = None


def create(path: Path, plan: Plan, settings: Settings) -> Member:
    """The owner's folder. Making the same one again changes nothing."""
    path = path.expanduser().absolute()
    if (path / "member.json").exists():
        owner = Member(path, "owner")
        if (owner.identity.plan, Registry(owner).settings) != (plan, settings):
            raise BadInput(f"{path} holds a federation with another plan or other settings. Choose another --home.")
        return owner
    certificate, key = make_certificate([*settings.hosts, "127.0.0.1"])
    make_private(path, beside={"invitations", "settings.json", "vault.json", "certificate.pem", "certificate.key"})
    (path / "invitations").mkdir(exist_ok=True)
    write(path / "certificate.key", key.encode())
    write(path / "settings.json", settings.encode())
    vault = Vault(reader_keys=[sealing.new_key()], raft=secrets.token_hex(32), swarm=new_swarm_key())
    write(path / "vault.json", vault.encode())
    return _settle_in(path, "owner", "owner", f"https://127.0.0.1:{settings.port}", certificate, plan)


def read_invite(path: Path, wait_s: float) -> Invite:
    deadline = time.monotonic() + wait_s
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    try:
        with path.open("rb") as file:
            return Invite.decode(file.read(MAX_INVITE_BYTES).decode("utf-8-sig").encode())
    except (OSError, UnicodeError, Unreadable) as error:
        raise BadInput(f"{path} cannot be read as an invite: {error}. Ask the owner for it again.") from None


def source_of(file: Path | None, shard: str | None, dataset: str | None, ceiling: float) -> Source:
    """A file's budget outlives the federation. A shard is public data, and starts afresh."""
    if (file is None) == (shard is None):
        raise BadInput("a peer needs either --data FILE, or --shard I/N to try things on the task's public data.")
    if not ceiling > 0:
        raise BadInput("--ceiling is an epsilon above 0, or inf for none.")
    limit = None if ceiling == math.inf else ceiling
    if file:
        file = file.expanduser().resolve()
        budget = user_data_path("fedledger") / "budgets" / f"{digest(dataset or str(file))[:32]}.sqlite"
        return Source(file=file, budget=budget, ceiling=limit)
    index, _, count = str(shard).partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= 1000):
        raise BadInput(f"--shard {shard} should have the form 2/6, for the second of six, with up to 1000 in all.")
    return Source(shard=(int(index), int(count)), budget=Path("budget.sqlite"), ceiling=limit)


def join(path: Path, invite: Invite, source: Source | None, place: tuple[str, int] | None, wait_s: float) -> Joined:
    """Make keys and claim an invite. A peer whose budget cannot bear the plan raises `BudgetSpent` before that."""
    path = path.expanduser().absolute()
    old = Member(path) if (path / "member.json").exists() else None
    if old is None:
        make_private(path, beside={"budget.sqlite", "certificate.pem", "ipfs", "kubo.log"})
    elif (old.identity.name, old.access.certificate.read_text()) != (invite.name, invite.certificate):
        raise BadInput(f"{path} belongs to {old.identity.name} in another federation or role. Choose another --home.")
    privacy, deadline = {}, time.monotonic() + wait_s
    if source:
        from .peer_node import quote  # It needs torch.

        welcome = old.load("welcome.json", Welcome) if old else None
        privacy = quote(path, invite.plan, source, welcome.contract if welcome else None)
    spot = _place(path, *place) if place else None
    if old and (was := old.identity.place) and was != spot and _has_joined(old, deadline):
        raise BadInput(f"{invite.name} has joined with --host {was.host} --port {was.port}. To move, it is replaced.")
    member = _settle_in(path, invite.name, invite.role, invite.gateway, invite.certificate, invite.plan, source, spot)
    if not _has_joined(member, deadline):
        claim = Claim(
            address=member.address,
            recipient=sealing.recipient_of(member.identity.age_key),
            token_digest=digest(member.identity.token),
            signature=sign_text(member.identity.key, digest(member.identity.token)),
            records=privacy.get("records"),
            place=spot,
        )
        ask(invite.gateway, Access(member.access.certificate, invite.token), "claim", claim)
    return Joined(invite.name, invite.role, member.address, **privacy)


def _place(path: Path, host: str, port: int) -> Place:
    try:
        socket.create_server((host, 0)).close()
        return Place(host=host, port=port, node_id=node_id(programs.kubo(), path / "ipfs", path / "kubo.log"))
    except (OSError, TypeError, ValueError):
        raise BadInput(f"--host {host} should be a name or IPv4 address of this machine, with no port.") from None


def _settle_in(
    path: Path,
    name: str,
    role: Role,
    gateway: str,
    certificate: str,
    plan: Plan,
    source: Source | None = None,
    place: Place | None = None,
) -> Member:
    """Write a member's identity, with the keys that the folder has, or new ones."""
    old = Member(path).identity if (path / "member.json").exists() else None
    if old and old.source and source and old.source.budget != source.budget and old.source.file == source.file:
        raise BadInput(f"{name} books this file to another data set. Give the same --dataset as before.")
    key, age_key, token = (
        (old.key, old.age_key, old.token) if old else (new_key(), sealing.new_key(), secrets.token_hex(32))
    )
    write(path / "certificate.pem", certificate.encode())
    identity = Identity(
        name=name,
        role=role,
        gateway=gateway,
        plan=plan,
        key=key,
        age_key=age_key,
        token=token,
        source=source,
        place=place,
    )
    write(path / "member.json", identity.encode())
    return Member(path)


def _has_joined(member: Member, deadline: float) -> bool:
    """Whether the gateway knows this member's own token. It is waited for until the deadline."""
    while True:
        try:
            member.ask("members")
            return True
        except Unknown:
            return False
        except ChainDown:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)

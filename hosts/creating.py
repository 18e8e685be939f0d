"""Makes a member's folder: the owner's from a plan, and any other from an invite."""

import math
import secrets
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ..common import code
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

if TYPE_CHECKING:
    from ..node.founder import Draft

MAX_INVITE_BYTES = 16 * 2**20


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
    notes: list[str] = field(default_factory=list)
    """About its records, for this peer alone."""


def create(path: Path, draft: "Draft", settings: Settings) -> Member:
    """The owner's folder. Making the same one again changes nothing."""
    from . import drafts  # It needs torch.

    path, plan = path.expanduser().absolute(), draft.plan
    if (path / "member.json").exists():
        owner = Member(path, "owner")
        if (drafts.load(path, owner.identity.plan), Registry(owner).settings) != (draft, settings):
            raise BadInput(f"{path} holds a federation with another plan, data or settings. Choose another --home.")
        return owner
    certificate, key = make_certificate([*settings.hosts, "127.0.0.1"])
    files = {"settings.json", "vault.json", "certificate.pem", "certificate.key"}
    make_private(path, beside={"invitations", "code", drafts.FOLDER, *files})
    code.keep(path, plan.code)
    drafts.save(path, draft)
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


def source_of(
    plan: Plan,
    file: Path | None,
    shard: str | None,
    dataset: str | None,
    ceiling: float,
    screen: str | None,
    bid: float,
) -> Source:
    """A data set's budget outlives the federation. A shard of a built-in task is public, and starts afresh."""
    from ..learning.tasks.own import data_set_of  # It needs torch.
    from ..privacy.budget import budget_path

    if (file is None) == (shard is None) or (shard and plan.table):
        raise BadInput("a peer needs --data FILE" + ("." if plan.table else ", or --shard I/N of the task's data."))
    if not ceiling > 0:
        raise BadInput("--ceiling is an epsilon above 0, or inf for none.")
    if not 0 <= bid <= 1e9:
        raise BadInput("--bid is an amount in ether from 0 to 1e9.")
    place, budget = None, Path("budget.sqlite")
    if file:
        file = file.expanduser().resolve()
        budget = budget_path(dataset or str(file))
    else:
        index, _, count = str(shard).partition("/")
        if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= 1000):
            raise BadInput(f"--shard {shard} should have the form 2/6, for the second of six, with up to 1000 in all.")
        place = int(index), int(count)
        if not plan.task.is_public:
            budget = budget_path(dataset or data_set_of(plan, place[0] - 1))
    if screen and screen != "schema":
        screen = str(Path(screen).expanduser().resolve())
    limit = None if ceiling == math.inf else ceiling
    return Source(file=file, shard=place, budget=budget, ceiling=limit, screen=screen, bid=bid)


def adopt_code(path: Path, invite: Invite, files: Sequence[Path]) -> None:
    """Allow a member's copies of the plan's code, and see that they run here."""
    plan = invite.plan
    if (path.expanduser() / "member.json").exists():
        code.recall(path.expanduser())
    code.adopt_files(plan.code, files)
    if _code_for(invite):
        from ..learning import vetting  # They need torch.
        from ..learning.tasks import load_task, network_of

        network_of(load_task(plan))
        if invite.role != "peer":
            vetting.parts(plan)


def _code_for(invite: Invite) -> dict[str, str]:
    """A peer needs only the task's."""
    own = code.file_of(invite.plan.task.name)
    return {file: digest for file, digest in invite.plan.code.items() if invite.role != "peer" or file == own}


def join(path: Path, invite: Invite, source: Source | None, place: tuple[str, int] | None, wait_s: float) -> Joined:
    """Make keys and claim an invite. A peer whose budget cannot bear the plan raises `BudgetSpent` before that."""
    path = path.expanduser().absolute()
    old = Member(path) if (path / "member.json").exists() else None
    if old is None:
        make_private(path, beside={"budget.sqlite", "code", "certificate.pem", "ipfs", "kubo.log"})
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
    code.keep(path, _code_for(invite))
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

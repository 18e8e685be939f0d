"""The gateway's desk: who a token is, and the answers to claims, welcomes and heartbeats."""

import hmac
import time
from collections.abc import Callable

from ..common.errors import BadInput
from ..ledger.history import History
from ..storage.sealing import recipient_of, seal
from .gateway import Caller
from .messages import Claim, Directory, Heartbeat, Listing, Place, Secrets, Welcome, digest
from .registry import Registry

UP_S = 6  # Three missed heartbeats.


class Desk:
    def __init__(self, registry: Registry, place: Place, swarm_key: str, history: Callable[[], History | None]) -> None:
        self._registry, self._place, self._swarm_key, self._history = registry, place, swarm_key, history
        self._owner = registry.owner.identity
        self._beats: dict[str, tuple[float, bool]] = {}

    def who(self, token: str) -> Caller | None:
        wanted = digest(token)
        if wanted == digest(self._owner.token):
            return Caller(self._owner.name, "owner")
        for each in self._registry.invitations():
            if wanted == (each.claim or each).token_digest:
                return Caller(each.name, each.role if each.claim else "invitee")
        return None

    def answer(self, caller: Caller, action: str, body: bytes) -> bytes:
        match action, caller.role == "invitee":
            case "claim", True:
                self._registry.claim(caller.name, Claim.decode(body))
            case "heartbeat", False:
                self._beats[caller.name] = (
                    time.monotonic(),
                    Heartbeat.decode(body).leading and caller.role == "aggregator",
                )
            case "welcome", False:
                return self._welcome(caller).encode()
            case "members", False:
                return self.directory().encode()
            case _:
                raise BadInput("the gateway's desk does not answer that.")
        return b"{}"

    def directory(self) -> Directory:
        members = [
            Listing(name=self._owner.name, role="owner", address=self._registry.owner.address, up=True, leading=False)
        ]
        fresh = {name: beat for name, beat in self._beats.copy().items() if time.monotonic() - beat[0] < UP_S}
        # A leader that died still has a fresh heartbeat, so the latest to say that it leads counts.
        leader = max((name for name in fresh if fresh[name][1]), key=lambda name: fresh[name][0], default=None)
        for each in self._registry.invitations():
            address, leading = (
                each.claim.address if each.claim else None,
                each.name == leader,
            )
            members.append(
                Listing(name=each.name, role=each.role, address=address, up=each.name in fresh, leading=leading)
            )
        return Directory(members=members)

    def _welcome(self, caller: Caller) -> Welcome:
        claims = {each.name: claim for each, claim in self._registry.joined()}
        claim, sealed = claims.get(caller.name), None
        if secrets := self._secrets(caller.role, claim):
            recipient = claim.recipient if claim else recipient_of(self._owner.age_key)
            sealed = seal(secrets.encode(), recipient).hex()
        confirmations = self._registry.settings.confirmations
        return Welcome(contract=self._registry.contract, confirmations=confirmations, secrets=sealed)

    def _secrets(self, role: str, claim: Claim | None) -> Secrets | None:
        if role == "peer" or (history := self._history()) is None:
            return None
        # Only keys in force, so that an aggregator on its way out never gets the one that shuts it out.
        readers, vault = history.readers, self._registry.vault
        keys = "\n".join(key for i, key in enumerate(vault.reader_keys) if i == 0 or recipient_of(key) in readers)
        if role != "aggregator":
            return Secrets(reader_keys=keys)
        replicas = {
            c.address: c.place for _, c in self._registry.joined() if c.address in history.aggregators and c.place
        }
        if claim is None or claim.address not in replicas:
            return None
        raft = hmac.new(vault.raft.encode(), str(len(readers)).encode(), "sha256").hexdigest()
        return Secrets(reader_keys=keys, raft=raft, swarm=self._swarm_key, owner=self._place, replicas=replicas)

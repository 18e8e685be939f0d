"""Where a trained model comes from: a file, a home's own copy, or the ledger."""

import json
import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..common import code as own_code
from ..common.cid import cid_of
from ..common.errors import BadInput, FedledgerError
from ..common.files import Unreadable
from ..hosts.sources import is_member, opened
from ..learning.weights import parse
from ..node.card import FROZEN, LATEST, Card, Contributor, card_of
from .model import Model, build, read_model

if TYPE_CHECKING:
    from ..ledger.contract import Contract
    from ..storage.blobs import Blobs

log = logging.getLogger(__name__)

Where = str | Path


def load_model(
    file: Where | None = None, *, home: Where | None = None, round: int | None = None, code: Iterable[Where] = ()
) -> Model:
    """An exported model, or one of a home's, by default the latest run's last.

    With a `file`, a `home` only lends its copy of the task's code. A home's own copy of the model spares the ledger.
    """
    files = [Path(each) for each in code]
    if file is not None:
        if round is not None:
            raise BadInput("a model's file holds one round. Give the file or --round, not both.")
        if home is not None:
            folder_of(home)
        return read_model(Path(file).expanduser(), files)
    folder = folder_of(home)
    return _kept(folder, round) or _fetched(folder, round)


def newest_model(home: Where | None, round: int | None) -> Model:
    """As `load_model`, but a member asks the ledger first, since its node may have missed rounds."""
    from ..ledger.rpc import ChainDown
    from ..storage.blobs import StorageDown

    folder = folder_of(home)
    if not is_member(folder):
        return _with_run(folder, load_model(home=folder, round=round))
    try:
        model = _fetched(folder, round)
    except (ChainDown, StorageDown) as error:
        if (model := _kept(folder, round)) is None:
            raise
        log.warning("%s Using round %d, the last that this peer saw.", error, model.card.round)
    return _with_own_total(folder, model)


def from_ledger(contract: "Contract", blobs: "Blobs", round: int | None, files: Iterable[Path] = ()) -> Model:
    from ..node.documents import Charter, read
    from ..node.federation import Federation

    history = contract.history()
    own_code.adopt_files(read(blobs, history.charter, Charter).plan.code, files)
    federation = Federation(contract, blobs, history)
    card = card_of(federation, round)
    return Model(card, federation.task, federation.network, federation.weights(card.cid))


def folder_of(home: Where | None) -> Path:
    """A member's folder or a run's, whose copy of the plan's code may then run."""
    from ..network.home import Home

    if home is None or not is_member(Path(home)):
        return Home.existing(home).path
    own_code.recall(folder := Path(home).expanduser().absolute())
    return folder


def _fetched(folder: Path, round: int | None) -> Model:
    with opened(folder) as found:
        assert found.blobs is not None
        return from_ledger(found.contract, found.blobs, round)


def _kept(folder: Path, round: int | None) -> Model | None:
    from ..node.federation import encode_model

    if not (path := folder / LATEST).exists():
        return None
    try:
        header, tensors = parse(path.read_bytes())
        if round not in (None, (card := Card.decode(header.encode())).round):
            return None
        task, network = build(card.plan)
        if card.frozen:
            if cid_of(frozen := (folder / FROZEN).read_bytes()) != card.frozen:
                raise Unreadable(f"{FROZEN} does not match its CID")
            network.load_frozen(frozen)
        if cid_of(encode_model(network, weights := network.decode(tensors))) != card.cid:
            raise Unreadable("its weights do not match their CID")
    except (OSError, Unreadable) as error:
        raise FedledgerError(f"{path} cannot be used: {error}. Delete it, and the ledger's copy is used.") from None
    return Model(card, task, network, weights)


def _with_run(folder: Path, model: Model) -> Model:
    """A local run knows every data set's budget, and how its last model did on the test data."""
    from ..network.budgets import totals
    from ..network.home import Home

    spent = {f"peer-{number}": total for number, total in enumerate(totals(Home(folder)), 1)}
    changes: dict = {"contributors": [_totalled(peer, spent.get(peer.name)) for peer in model.card.contributors]}
    result = json.loads(path.read_bytes()) if (path := folder / "result.json").exists() else {}
    if result.get("measured_on") == "test" and len(result["rounds"]) == model.card.round:
        changes["test_metrics"] = result["metrics"]
    return replace(model, card=model.card.model_copy(update=changes))


def _with_own_total(folder: Path, model: Model) -> Model:
    from ..hosts.member import Member
    from ..privacy.budget import Budget

    member, card = Member(folder), model.card
    if (source := member.identity.source) is None or not (folder / source.budget).exists():
        return model
    total = Budget(folder / source.budget).spent(card.plan.privacy.delta)
    peers = [_totalled(peer, total) if peer.address == member.address else peer for peer in card.contributors]
    return replace(model, card=card.model_copy(update={"contributors": peers}))


def _totalled(peer: Contributor, total: float | None) -> Contributor:
    return peer.model_copy(update={"unbounded": True} if total == math.inf else {"epsilon_total": total})

"""A trained model in memory, and as a safetensors file that needs no ledger."""

import base64
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ..common import code
from ..common.errors import BadInput
from ..common.files import Unreadable
from ..learning.records import Inputs
from ..learning.tasks import Task, load_task, network_of
from ..learning.tasks.start import restore, tensors_in
from ..learning.weights import Network
from ..node.card import Card
from ..plan import Plan

PERSONAL = "personal."
"""Starts the names of a personal model's tensors, so that nothing loads it in place of a global one by accident."""


@dataclass(frozen=True)
class Model:
    card: Card
    """For a personal model, that of the global one which it started from."""
    task: Task
    network: Network
    weights: Tensor
    personal: str | None = None
    """The name of the peer whose own it is."""

    @cached_property
    def module(self) -> nn.Module:
        """The user's own copy, on the CPU and in evaluation mode."""
        copy, base = network_of(self.task), self.network.base()
        copy.module.load_state_dict(self.network.state_dict(self.weights))
        for name, tensor in copy.base().items():  # With the buffers that a state_dict omits.
            tensor.copy_(base[name])
        return copy.module.eval()

    def outputs(self, x: Inputs) -> Tensor:
        return self.network.outputs(self.weights, x)

    def encode(self) -> bytes:
        state, about = self.network.state_dict(self.weights), {"format": "pt", "card": self.card.encode().decode()}
        # A strict `load_state_dict` would refuse buffers that are not persistent, and they may have been drawn.
        if others := {n: t.cpu().contiguous().clone() for n, t in self.network.base().items() if n not in state}:
            about["buffers"] = base64.b64encode(safetensors.torch.save(others)).decode()
        if self.personal is None:
            return safetensors.torch.save(state, about | {"plan": self.card.plan.model_dump_json()})
        return safetensors.torch.save({PERSONAL + n: t for n, t in state.items()}, about | {"personal": self.personal})


def build(plan: Plan) -> tuple[Task, Network]:
    task = load_task(plan)
    return task, network_of(task)


def read_model(path: Path, files: Iterable[Path] = ()) -> Model:
    """An exported or a personal model. The file names a task's code by its hash, and `files` are the user's copies."""
    try:
        with safe_open(path, "pt") as file:
            about, (state, others) = file.metadata() or {}, tensors_in(file)
        if "card" not in about:
            raise BadInput(f"{path} has no model card. Give a file that `fedledger export` wrote.")
        card = Card.decode(about["card"].encode())
    except (OSError, ValueError, SafetensorError, Unreadable) as error:
        cause, fix = str(error).rstrip("."), "Give the .safetensors that `fedledger export` wrote."
        raise BadInput(f"{path} cannot be read as an exported model: {cause}. {fix}") from None
    if "personal" in about:
        state = {name.removeprefix(PERSONAL): tensor for name, tensor in state.items()}
    code.adopt_files(card.plan.code, files)
    task, network = build(card.plan)
    restore(network.module, state, others, str(path))
    return Model(card, task, network, network.weights(), about.get("personal"))

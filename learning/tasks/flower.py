"""Lets a Flower `NumPyClient` do a peer's training. It does not import Flower."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ...common import code
from ...common.errors import BadInput
from ..records import Records


@dataclass(frozen=True, eq=False, kw_only=True)
class ClientRecords(Records):
    """A peer's records, with the way to its client."""

    client: Callable[[], Any]
    original: Records


def fit(module: nn.Module, records: Records, number: int) -> None:
    """One round. The arrays are those of the `state_dict`, in its order, as in Flower's own examples."""
    state = module.state_dict(keep_vars=True)
    with code.blamed("the task's client"):
        sent = [tensor.detach().cpu().numpy().copy() for tensor in state.values()]
        arrays, _, _ = _client(records).fit(sent, {"server_round": number, "current_round": number})
        _check_shapes("fit", arrays, module)
    for (name, tensor), array in zip(state.items(), arrays, strict=True):
        if tensor.requires_grad or name.rpartition(".")[2].startswith("running_"):  # The frozen base stays.
            tensor.detach().copy_(torch.tensor(array))


def check(module: nn.Module, records: Records) -> None:
    """Before the start: the client can be made, and its model is the one for scoring, if it tells."""
    with code.blamed("the task's client"):
        if len(arrays := _client(records).get_parameters({})):
            _check_shapes("get_parameters", arrays, module)


def _client(records: Records) -> Any:
    if isinstance(records, ClientRecords) and all(vars(records)[k] is v for k, v in vars(records.original).items()):
        return getattr(client := records.client(), "numpy_client", client)  # As `to_client()` wraps it.
    raise BadInput("a Flower client reads its own records, so no screening, behaviour or policy can change them.")


def _check_shapes(method: str, arrays: Sequence[Any], module: nn.Module) -> None:
    found, wanted = [np.shape(array) for array in arrays], [tuple(t.shape) for t in module.state_dict().values()]
    if found != wanted:
        raise BadInput(f"the client's {method} gives the shapes {found}, and the model's state_dict has {wanted}.")

"""`[task] start`: an exported model as a new federation's first."""

import base64
import binascii
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ...common.errors import BadInput
from ...plan import LocalPlan, Plan
from ...plan.section import show
from ...plan.task import FILES, TABLE_KEYS


def with_its_schema(plan: LocalPlan, path: Path) -> LocalPlan:
    """A table's weights mean something only under the schema that they were trained with."""
    with _opened(path) as file:
        try:
            old = Plan.model_validate_json((file.metadata() or {}).get("plan", ""))
        except ValidationError:
            old = None
    if old is None or not old.table:
        raise BadInput(f"[task] start: {path} has no table's schema. Give a file that `fedledger export` wrote.")
    kept = {key: getattr(old.task, key) for key in (*TABLE_KEYS, "model") if key not in FILES}
    for key, value in kept.items():
        if (given := getattr(plan.task, key)) != value and given not in (None, [], "auto"):
            raise BadInput(
                f"[task] {key} = {show(given)}, and {path} was trained with {show(value)}. "
                "A federation that starts from it keeps its schema: use the same, or remove start."
            )
    return plan.model_copy(update={"table": old.table, "task": plan.task.model_copy(update=kept)})


def load_start(module: nn.Module, path: Path) -> None:
    with _opened(path) as file:
        state, buffers = tensors_in(file)
    restore(module, state, buffers, f"[task] start: {path}")


def tensors_in(file: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """An open export's state_dict, and the buffers that one omits, which may have been drawn at random."""
    others = (file.metadata() or {}).get("buffers")
    state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # It is no dict.
    return state, safetensors.torch.load(base64.b64decode(others)) if others else {}


def restore(module: nn.Module, state: dict[str, Tensor], buffers: dict[str, Tensor], what: str) -> None:
    try:
        module.load_state_dict(state)
        for name, buffer in buffers.items():
            module.get_buffer(name).copy_(buffer)
    except (RuntimeError, AttributeError) as error:
        raise BadInput(f"{what} does not fit the task's model. {' '.join(str(error).split())[:600]}") from None
    running = (buffer for name, buffer in module.named_buffers() if name.rpartition(".")[2].startswith("running_"))
    if not all(tensor.isfinite().all() for tensor in (*module.parameters(), *running)):
        raise BadInput(f"{what} has weights that are not finite.")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            if "personal" in (file.metadata() or {}):
                raise BadInput(
                    f"[task] start: {path} is a personal model, which was trained without privacy and must not be "
                    "published. Give a file that `fedledger export` wrote."
                )
            yield file
    except (OSError, SafetensorError, binascii.Error) as error:
        hint = "Give an export, or write it with safetensors.torch.save_file(model.state_dict(), FILE)."
        raise BadInput(f"[task] start: {path} cannot be read as safetensors: {error}. {hint}") from None

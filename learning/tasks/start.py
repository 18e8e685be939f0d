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
from torch import nn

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
        state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # It is no dict.
        # An export carries the buffers that a state_dict omits, since they may have been drawn at random.
        others = (file.metadata() or {}).get("buffers")
        buffers = safetensors.torch.load(base64.b64decode(others)) if others else {}
    try:
        module.load_state_dict(state)
        for name, buffer in buffers.items():
            module.get_buffer(name).copy_(buffer)
    except (RuntimeError, AttributeError) as error:
        cause = " ".join(str(error).split())[:600]
        raise BadInput(f"[task] start: {path} does not fit the task's model. {cause}") from None
    if not all(weight.isfinite().all() for weight in module.parameters()):
        raise BadInput(f"[task] start: {path} has weights that are not finite.")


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

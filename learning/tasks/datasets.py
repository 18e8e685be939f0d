"""Records from what PyTorch users have: tensors, arrays, a `Dataset` or a `DataLoader`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ...common.errors import BadInput
from ..arrays import MAX_BYTES
from ..records import Records

LABELS = ("label", "labels", "target", "y")
_RAGGED = "its records differ in shape. Pad or resize them to one."
_FORMS = "Give (x, y) as tensors or arrays, or a Dataset of such pairs. Several inputs go before the label."


def to_records(data: Any, names: Sequence[str] = ()) -> Records:
    """Everything is read once, into memory. `names` are those of the model's arguments."""
    if isinstance(data, Records):
        return data
    batches, size = [], 0
    for batch in _batches(data):
        if isinstance(batch, Mapping) and not batch.keys() & LABELS:
            raise BadInput(f"it has the keys {list(batch)}, and needs the label under one of {', '.join(LABELS)}.")
        batches.append(parts := tensors(batch, names))
        if [part.shape[1:] for part in parts] != [part.shape[1:] for part in batches[0]]:
            raise BadInput(_RAGGED)
        if (size := size + sum(part.nbytes for part in parts)) > MAX_BYTES:
            raise BadInput(f"it is larger than {MAX_BYTES // 2**30} GiB.")
    if not batches:
        raise BadInput("it has no records.")
    *x, y = batches[0] if len(batches) == 1 else map(torch.cat, zip(*batches, strict=True))
    if not x:
        raise BadInput(f"it has no labels. {_FORMS}")
    return Records(x[0] if len(x) == 1 else tuple(x), y)


def tensors(columns: Any, names: Sequence[str] = ()) -> list[Tensor]:
    """Each input and then the label, with one row for each record."""
    parts = list(_leaves(columns, names))
    if len({part.shape[:1] for part in parts}) != 1 or not parts[0].ndim:
        raise BadInput(f"its parts have the shapes {[list(p.shape) for p in parts]}, and need a row for each record.")
    if not len(parts[0]):
        raise BadInput("it has no records.")
    return parts


def _batches(data: Any) -> Iterator[Any]:
    if isinstance(data, DataLoader):
        yield from _once_each(data)
    elif isinstance(data, tuple | Mapping | Tensor | np.ndarray) or _is_columns(data):
        yield data
    elif hasattr(data, "__getitem__"):
        yield from DataLoader(data, 256, collate_fn=_collate)
    else:
        raise BadInput(f"it is {'None' if data is None else f'a {type(data).__name__}'}. {_FORMS}")


def _once_each(loader: DataLoader) -> DataLoader:
    """The same in this process, since each worker would repeat an iterable dataset. Privacy is for one copy."""
    if getattr(loader.batch_sampler, "drop_last", False):
        raise BadInput("a DataLoader with drop_last would lose records. Give its dataset.")
    if isinstance(loader.dataset, IterableDataset):
        return DataLoader(loader.dataset, loader.batch_size, collate_fn=loader.collate_fn)
    draws = list(loader.batch_sampler or loader.sampler)
    if len(places := np.concatenate([np.ravel(draw) for draw in draws] or [[]])) > len(np.unique(places)):
        raise BadInput("its DataLoader's sampler repeats records. Give its dataset, and weigh classes in the loss.")
    how: dict[str, Any] = {"batch_sampler": draws} if loader.batch_sampler else {"batch_size": None, "sampler": draws}
    return DataLoader(loader.dataset, collate_fn=loader.collate_fn, **how)


def _is_columns(data: Any) -> bool:
    return isinstance(data, list) and any(hasattr(part, "shape") for part in data[:1])


def _collate(items: list[Any]) -> Any:
    try:
        return default_collate(items)
    except RuntimeError:
        raise BadInput(_RAGGED) from None


def _in_order(keys: list[str], names: Sequence[str]) -> list[str]:
    """A dict's keys as the model takes them, if they are its arguments' names, and then the label's."""
    labels, inputs = [key for key in keys if key in LABELS], [key for key in keys if key not in LABELS]
    if len(labels) > 1:
        raise BadInput(f"it has the keys {labels}, and needs the label under only one.")
    if set(inputs) <= set(names):
        if skipped := [name for name in names[: len(inputs)] if name not in inputs]:
            raise BadInput(f"it has the keys {keys}, and lacks {skipped[0]!r}, which forward takes before one of them.")
        inputs = list(names[: len(inputs)])
    return inputs + labels


def _leaves(value: Any, names: Sequence[str]) -> Iterator[Tensor]:
    if isinstance(value, Mapping):
        value = [value[key] for key in _in_order(list(value), names)]
    if isinstance(value, tuple | list) and value and not np.isscalar(value[0]):
        for part in value:
            yield from _leaves(part, names)
    elif isinstance(value, Tensor):
        yield value.detach().cpu()
    elif (array := np.asarray(value)).dtype.kind in "biuf":
        yield torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    else:
        raise BadInput(f"it holds values of type {array.dtype}, and a model needs numbers. Count classes from 0.")

"""A member's own records, from a NumPy .npz file with the arrays x and y."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..common.errors import BadInput
from .tasks import Records, Task

MAX_BYTES = 2**32


def read_inputs(path: Path, task: Task) -> Tensor:
    raw = _array(path, "x")
    try:
        return task.encode(raw)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def read_records(path: Path, task: Task) -> Records:
    x, y, classes = read_inputs(path, task), _array(path, "y"), int(task.labels().max()) + 1
    if y.shape not in ((len(x),), (len(x), 1)):
        raise BadInput(f"{path}: y has the shape {y.shape}, and needs one label for each of the {len(x)} records.")
    if len(wrong := np.flatnonzero(~np.isin(y, range(classes)))):
        raise BadInput(f"{path}: y[{wrong[0]}] is {y.flat[wrong[0]]}, and a label is a whole number below {classes}.")
    return Records(x, torch.from_numpy(y.ravel().astype(np.int64)))


def _array(path: Path, name: str) -> np.ndarray:
    hint = "Write it with numpy.savez(FILE, x=pixels, y=labels)."
    try:
        with zipfile.ZipFile(path) as archive:
            if (entry := next((e for e in archive.infolist() if e.filename.lower() == f"{name}.npy"), None)) is None:
                raise BadInput(f"{path} has no array {name}. {hint}")
            if entry.file_size > MAX_BYTES:
                raise BadInput(f"{path}: {name} is larger than {MAX_BYTES // 2**30} GiB.")
            array = np.lib.format.read_array(archive.open(entry), allow_pickle=False)
    except (OSError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"{path} cannot be read as a .npz file: {error}. {hint}") from None
    if array.dtype.kind not in "iuf" or not array.size:
        raise BadInput(f"{path}: {name} should hold numbers, and holds {array.size} values of type {array.dtype}.")
    return array

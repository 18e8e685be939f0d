"""A member's own records, from a NumPy .npz file with the arrays x and y."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..common.errors import BadInput
from .records import Records

MAX_BYTES = 2**32
_HINT = "Write it with numpy.savez(FILE, x=inputs, y=labels)."


def read_inputs(path: Path, encode: Callable[[np.ndarray], Tensor]) -> Tensor:
    raw = _array(path, "x")
    try:
        return encode(raw)
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def read_records(path: Path, encode: Callable[[np.ndarray], Tensor], classes: int) -> Records:
    x, y = read_inputs(path, encode), _array(path, "y")
    if y.shape not in ((len(x),), (len(x), 1)):
        raise BadInput(f"{path}: y has the shape {y.shape}, and needs one label for each of the {len(x)} records.")
    if len(wrong := np.flatnonzero(~np.isin(y, range(classes)))):
        raise BadInput(f"{path}: y[{wrong[0]}] is {y.flat[wrong[0]]}, and a label is a whole number below {classes}.")
    return Records(x, torch.from_numpy(y.ravel().astype(np.int64)))


def read_arrays(path: Path) -> list[np.ndarray]:
    """A model's inputs: x, or for several x0, x1 and so on."""
    with _opened(path) as archive:
        names = {name.lower() for name in archive.namelist()}
    several = list(takewhile(lambda name: f"{name}.npy" in names, (f"x{number}" for number in count())))
    return [_array(path, name) for name in several or ["x"]]


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"{path} cannot be read as a .npz file: {error}. {_HINT}") from None


def _array(path: Path, name: str) -> np.ndarray:
    with _opened(path) as archive:
        if (entry := next((e for e in archive.infolist() if e.filename.lower() == f"{name}.npy"), None)) is None:
            raise BadInput(f"{path} has no array {name}. {_HINT}")
        if entry.file_size > MAX_BYTES:
            raise BadInput(f"{path}: {name} is larger than {MAX_BYTES // 2**30} GiB.")
        array = np.lib.format.read_array(archive.open(entry), allow_pickle=False)
    if array.dtype.kind not in "biuf" or not array.size:
        raise BadInput(f"{path}: {name} should hold numbers, and holds {array.size} values of type {array.dtype}.")
    return array

"""`fedledger predict`: a model's answers for a file, as columns in the file's order."""

import io
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
from torch import Tensor

from ..common.errors import BadInput
from ..common.text import inert
from ..learning.metrics import columns
from ..learning.tables import encoding
from ..learning.tables.files import read_sheet
from ..learning.tasks.table import Table
from ..plan.section import show
from .model import Model
from .sources import Where, load_model

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)

_CHUNK = 2**15
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?")  # It has a sign at most, so a spreadsheet has nothing to run.


def predict(
    inputs: Where,
    model: Model | Where | None = None,
    *,
    home: Where | None = None,
    keep: Iterable[str] = (),
    threshold: float | None = None,
) -> "DataFrame":
    """A row for each of the file's records, by a loaded model, an exported one, or a home's last.

    `keep` names columns of a table to copy beside the predictions. Of two classes, the positive one is predicted from
    a probability of `threshold`.
    """
    if not isinstance(inputs, str | PathLike):
        raise BadInput(
            f"predict reads a file, and was given a {type(inputs).__name__}. Save a DataFrame with to_parquet, or "
            "call load_model(...).module on tensors."
        )
    model = model if isinstance(model, Model) else load_model(model, home=home)
    found = predictions(model, Path(inputs).expanduser(), [keep] if isinstance(keep, str) else list(keep), threshold)
    return pa.table([_plain(column) for column in found.columns], found.column_names).to_pandas()


def predictions(model: Model, path: Path, keep: Sequence[str] = (), threshold: float | None = None) -> pa.Table:
    """`row` is a table's row number as its user sees it, and otherwise the record's index."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise BadInput(f"--threshold is a probability from 0 to 1, and {threshold:g} is not.")
    if isinstance(task := model.task, Table):
        schema = task.schema
        sheet = read_sheet(path, [*keep, *(column.name for column in schema.columns)])
        x, rows, classes = encoding.inputs(sheet, schema), sheet.rows, schema.classes
        for note in encoding.notes(sheet, schema):
            log.warning("%s", note)
        kept = {name: sheet.cells(name).dictionary_encode() for name in keep}
        outputs, regression = model.outputs(x), not classes
    elif keep:
        raise BadInput("--keep copies a table's columns, and this model's task is not a table.")
    else:
        outputs, kept = model.outputs(task.inputs(path)), {}
        rows, classes, regression = np.arange(len(outputs)), [], model.card.plan.task.problem == "regression"
    if threshold is not None and (regression or outputs[0].numel() > 2):
        raise BadInput("--threshold needs a model of two classes. Leave it out.")
    answers = _values(outputs) if regression else _classes(outputs, classes, threshold)
    for name in kept.keys() & {"row", *answers}:
        raise BadInput(f"the result has a column {show(name)} of its own. Rename that of {path} to keep it.")
    return pa.table({"row": rows, **kept, **answers})


def _values(outputs: Tensor) -> dict[str, pa.Array]:
    rows = outputs.reshape(len(outputs), -1).T.numpy()
    return {f"prediction_{place}" if len(rows) > 1 else "prediction": pa.array(row) for place, row in enumerate(rows)}


def _classes(outputs: Tensor, names: Sequence[str], threshold: float | None) -> dict[str, pa.Array]:
    logits = columns(outputs, torch.zeros(1, dtype=torch.int64))
    shares = logits.softmax(0).float().numpy()
    best = pa.array(logits.numpy().argmax(0) if threshold is None else (shares[1] >= threshold).astype(np.int64))
    return {"prediction": pa.DictionaryArray.from_arrays(best, names) if names else best} | {
        f"probability_{name}": pa.array(row) for name, row in zip(names or range(len(shares)), shares, strict=True)
    }


def as_csv(found: pa.Table) -> Iterator[bytes]:
    """Text that a spreadsheet would run gets a leading apostrophe."""
    safe = [_inert(column.combine_chunks()) for column in found.columns]
    for number, batch in enumerate(pa.table(safe, list(map(inert, found.column_names))).to_batches(_CHUNK)):
        pyarrow.csv.write_csv(batch, file := io.BytesIO(), pyarrow.csv.WriteOptions(include_header=not number))
        yield file.getvalue()


def as_json(found: pa.Table) -> Iterator[bytes]:
    """A list with an object for each row."""
    names = (json.dumps(name).replace("%", "%%") for name in found.column_names)
    form = "{" + ", ".join(f"{name}: %s" for name in names) + "}"
    texts = pa.table([_json(column.combine_chunks()) for column in found.columns], found.column_names)
    for number, batch in enumerate(texts.to_batches(_CHUNK)):
        rows = zip(*(column.to_numpy(zero_copy_only=False) for column in batch.columns), strict=True)
        yield ((",\n" if number else "[") + ",\n".join(map(form.__mod__, rows))).encode()
    yield b"]\n"


def _inert(column: pa.Array) -> pa.Array:
    if not isinstance(column, pa.DictionaryArray):
        return column
    texts = column.dictionary.to_pylist()
    return pa.array([text if _NUMBER.fullmatch(text) else inert(text) for text in texts]).take(column.indices)


def _json(column: pa.Array) -> pa.Array:
    if not isinstance(column, pa.DictionaryArray):
        return column.cast(pa.large_string())
    return pa.array(map(json.dumps, column.dictionary.to_pylist())).take(column.indices)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.large_string()) if pa.types.is_dictionary(column.type) else column

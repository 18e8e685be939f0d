"""Pickles of plain data. pysyncobj unpickles what other members send, which must not let one run code on another."""

import io
import pickle
from typing import IO, Any, NoReturn

import pysyncobj.journal
import pysyncobj.pickle

_PROTOCOL = 4  # The first that writes bytes and sets without naming a global.


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def load(file: IO[bytes]) -> Any:
    return _PlainUnpickler(file).load()


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def dump(value: object, file: IO[bytes]) -> None:
    pickle.dump(value, file, _PROTOCOL)


def dumps(value: object) -> bytes:
    return pickle.dumps(value, _PROTOCOL)


def restrict() -> None:
    """Make these four functions the only pickling that pysyncobj does in this process."""
    pysyncobj.pickle.__dict__.update(load=load, loads=loads, dump=dump, dumps=dumps)
    pysyncobj.journal.__dict__.update(loads=loads, dumps=dumps)  # It imports them by name.

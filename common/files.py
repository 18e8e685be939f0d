"""Files that survive a crash, and documents that carry their format's version."""

import os
import tempfile
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import FedledgerError


def write(path: Path, data: bytes) -> None:
    """Replace a file all at once. On return it is on disk, readable by its owner alone."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    Path(file.name).replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Data(BaseModel):
    """Immutable data with no unknown keys and no NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Unreadable(FedledgerError):
    """Stored bytes are damaged, or in a format that this release does not know."""


class _Versioned(BaseModel):
    format: int


def check_format(what: str, found: int, known: int) -> None:
    if found != known:
        raise Unreadable(f"{what} has format {found}, and this fedledger reads format {known}. Upgrade fedledger.")


class Document(Data):
    """JSON that is stored or published, under the version of its format."""

    what: ClassVar[str]
    format: int = 1

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            check_format(cls.what, _Versioned.model_validate_json(data).format, cls.model_fields["format"].default)
            return cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise Unreadable(f"{cls.what} is damaged: {' '.join([*map(str, first['loc']), first['msg']])}") from None

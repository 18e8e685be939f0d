"""Files that survive a crash, and documents that carry their format's version."""

import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import BadInput, FedledgerError


def write(path: Path, data: bytes) -> None:
    """Replace a file all at once. On return it is on disk, readable by its owner alone."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as file:
        try:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            Path(file.name).replace(path)
        except OSError as error:
            Path(file.name).unlink()
            raise OSError(error.errno, error.strerror, str(path)) from None
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def make_private(folder: Path, beside: Collection[str]) -> None:
    """Make a folder for --home that only its owner can read. It may hold only hidden files and those named."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(path.name not in beside and not path.name.startswith(".") for path in folder.iterdir()):
            raise BadInput(f"{folder} holds other files. Choose a new or empty folder for --home.")
        folder.chmod(0o700)
    except OSError as error:
        raise BadInput(f"cannot make the folder {folder}: {error.strerror}.") from None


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

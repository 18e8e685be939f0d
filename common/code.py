"""A user's own code, which a plan names as `file.py:name`.

Code never travels. A plan gives the file's hash, and a process runs only a copy that its own user has pointed it to.
"""

import hashlib
import sys
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from .errors import BadInput

T = TypeVar("T")

_allowed: dict[str, tuple[Path, bytes]] = {}


def is_reference(name: str) -> bool:
    file, _, attribute = name.rpartition(":")
    return file.endswith(".py") and attribute.isidentifier()


def file_of(reference: str) -> str:
    return reference.rpartition(":")[0]


def allow(path: Path) -> str:
    """Let this process run a file as it is now, and return its hash."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    digest = hashlib.sha256(source).hexdigest()
    _allowed[digest] = path.absolute(), source
    return digest


def load(reference: str, hashes: Mapping[str, str]) -> Any:
    file, _, attribute = reference.rpartition(":")
    if hashes.get(file) not in _allowed:
        raise BadInput(f"the plan needs {file}, with the SHA-256 {hashes.get(file)}. Name your copy with --code.")
    if not hasattr(module := _run(hashes[file]), attribute):
        raise BadInput(f"{file} defines no {attribute}.")
    return getattr(module, attribute)


def choose(name: str, built_in: Mapping[str, Callable[[], T]], hashes: Mapping[str, str]) -> T:
    """A new instance of a built-in class, or of a user's."""
    return (built_in[name] if name in built_in else load(name, hashes))()


@cache
def _run(digest: str) -> ModuleType:
    path, source = _allowed[digest]
    module = sys.modules[f"_fedledger_{digest}"] = ModuleType(f"_fedledger_{digest}")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), module.__dict__)
    return module

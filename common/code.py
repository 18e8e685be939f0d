"""A user's own code, which a plan names as `file.py:name`.

Code never travels. A plan gives the file's hash, and a process runs only a copy that its own user has pointed it to.
"""

import ast
import builtins
import hashlib
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from platformdirs import user_state_path

from .errors import BadInput, FedledgerError
from .files import Document, write

T = TypeVar("T")

_PREFIX = "_fedledger_"


class Copy(Document):
    """A file as it was when it was allowed, with the files beside it that it imports."""

    what = "a kept copy of the plan's code"
    path: Path
    sources: dict[str, str]
    """By module name. Each byte is one character."""

    @property
    def digest(self) -> str:
        """The file's SHA-256. With others, that of all their hashes and the others' names."""
        hashes = {name: hashlib.sha256(text.encode("latin-1")).hexdigest() for name, text in self.sources.items()}
        own = hashes.pop(self.path.stem, "")
        return hashlib.sha256(f"{own} {sorted(hashes.items())}".encode()).hexdigest() if hashes else own


_allowed: dict[str, Copy] = {}
_foreign: dict[str, Path] = {}
"""The folders with code that this user never allowed."""


def is_reference(name: str) -> bool:
    file, _, attribute = name.rpartition(":")
    return file.endswith(".py") and attribute.isidentifier()


def file_of(reference: str) -> str:
    return reference.rpartition(":")[0]


def allow(path: Path) -> str:
    """Let this process run a file as it is now, and return its hash."""
    path, sources, pending = path.absolute(), {}, [path.absolute()]
    while pending:
        if (file := pending.pop()).stem not in sources:
            try:
                source = file.read_bytes()
                tree = ast.parse(source, file)
            except OSError as error:
                raise BadInput(f"cannot read {file}: {error.strerror}.") from None
            except (SyntaxError, ValueError) as error:
                line, cause = getattr(error, "lineno", 0) or 1, getattr(error, "msg", error)
                raise BadInput(f"{file}, line {line}: {type(error).__name__}: {cause}") from None
            sources[file.stem] = source.decode("latin-1")
            pending += (other for name in _imports(tree) if (other := path.with_name(f"{name}.py")).is_file())
    copy = Copy(path=path, sources=sources)
    _allowed[copy.digest] = copy
    return copy.digest


def _imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def imported(hashes: Mapping[str, str]) -> list[str]:
    """The modules that a plan's code names, apart from its own files."""
    copies = [copy for copy in held() if copy.digest in hashes.values()]
    trees = ((copy, ast.parse(text.encode("latin-1"))) for copy in copies for text in copy.sources.values())
    return [name for copy, tree in trees for name in _imports(tree) if name not in copy.sources]


def adopt_files(hashes: Mapping[str, str], paths: Iterable[Path]) -> None:
    """Allow a member's copies, each of which must be one of a plan's files."""
    for path in paths:
        if (digest := allow(path.expanduser())) not in hashes.values():
            wanted = ", ".join(f"{file} with {each}" for file, each in hashes.items()) or "no code"
            raise BadInput(f"{path} has the hash {digest}, and the plan names {wanted}. Ask the owner for its files.")


def held() -> list[Copy]:
    """What this process may run, for `adopt` in another."""
    return list(_allowed.values())


def adopt(copies: Iterable[Copy]) -> None:
    _allowed.update({copy.digest: copy for copy in copies})


def keep(folder: Path, hashes: Mapping[str, str]) -> None:
    """Store a plan's code in a home, so that later edits change neither a resumed run nor an audit."""
    for file in hashes:
        copy = _allowed[_digest(file, hashes)]
        for path, data in (_receipt(copy), b""), (folder / "code" / f"{copy.digest}.json", copy.encode()):
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, data)


def recall(folder: Path) -> None:
    """Allow the code in a home again, if it was this user who kept it, or who vouches for the folder."""
    trusted = os.environ.get("FEDLEDGER_TRUST")
    for copy in (Copy.decode(path.read_bytes()) for path in folder.glob("code/[!.]*.json")):
        if _receipt(copy).exists() or (trusted and Path(trusted).expanduser().resolve() == folder.resolve()):
            adopt([copy])
        else:
            _foreign[copy.digest] = folder


def _receipt(copy: Copy) -> Path:
    return user_state_path("fedledger") / "allowed" / hashlib.sha256(copy.encode()).hexdigest()


def path_of(reference: str, hashes: Mapping[str, str]) -> Path:
    return _allowed[_digest(file_of(reference), hashes)].path


def load(reference: str, hashes: Mapping[str, str]) -> Any:
    file, _, attribute = reference.rpartition(":")
    digest = _digest(file, hashes)
    with blamed():
        module = _run(digest, _allowed[digest].path.stem)
    if not hasattr(module, attribute):
        raise BadInput(f"{file} defines no {attribute}.")
    return getattr(module, attribute)


def unload() -> None:
    """The next `load` runs each file afresh, as a new process would."""
    for name in [name for name in sys.modules if name.startswith(_PREFIX)]:
        del sys.modules[name]


def choose(name: str, built_in: Mapping[str, Callable[[], T]], hashes: Mapping[str, str]) -> T:
    """A new instance of a built-in class, or of a user's."""
    if name in built_in:
        return built_in[name]()
    with blamed(name):
        return load(name, hashes)()


@contextmanager
def blamed(what: str | None = None) -> Iterator[None]:
    """Turn an error that came through a user's code into `BadInput` with its place. With `what`, any error."""
    try:
        yield
    except FedledgerError:
        raise
    except (Exception, SystemExit) as error:
        places = [
            f"{_file_name(frame.f_code.co_filename)}, line {line}, in {frame.f_code.co_name}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if str(frame.f_globals.get("__name__")).startswith((_PREFIX, "__main__"))
        ]
        if not places and not what:
            raise
        hint = ""
        if isinstance(error, ImportError):
            hint = ". A .py file beside it is found by `import name`, and anything else must be installed."
        raise BadInput(f"{places[-1] if places else what}: {type(error).__name__}: {error}{hint}") from error


def _file_name(name: str) -> str:
    return "your script or cell" if name == "<dynamic-code>" else name  # What cloudpickle makes of it.


def _digest(file: str, hashes: Mapping[str, str]) -> str:
    if (digest := hashes.get(file, "unknown")) in _allowed:
        return digest
    if folder := _foreign.get(digest):
        raise BadInput(
            f"the plan needs {file}, and the copy in {folder} was kept by another user or on another machine. "
            "It would run with your rights. If you trust that folder, set FEDLEDGER_TRUST to its path."
        )
    raise BadInput(f"the plan needs {file}, with the hash {digest}. Name your copy with --code.")


def _run(digest: str, name: str) -> ModuleType:
    """One module of a copy. Its imports find the copy's other modules, and never those on the disk now."""
    copy = _allowed[digest]
    path = copy.path.with_name(f"{name}.py")
    # The same code in another folder has other files beside it.
    key = f"{_PREFIX}{hashlib.sha256(f'{digest}{path}'.encode(errors='replace')).hexdigest()[:16]}"
    if key in sys.modules:
        return sys.modules[key]

    def find(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
        if name in copy.sources and not level:
            return _run(digest, name)
        return builtins.__import__(name, globals, locals, fromlist, level)

    module = sys.modules[key] = ModuleType(key)
    vars(module).update(__file__=str(path), __builtins__={**vars(builtins), "__import__": find})
    try:
        exec(compile(copy.sources[name].encode("latin-1"), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[key]
        raise
    return module

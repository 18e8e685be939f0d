"""`fedledger.run`: a local federation from a script or a notebook."""

import base64
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common import code
from ..common.errors import BadInput
from ..planfile import make_plan, read_tables
from . import run as network
from .forkserver import STEWARD, preload
from .home import Home
from .progress import Progress

if TYPE_CHECKING:
    from ..learning.tasks.parts import Task
    from .outcome import RunResult

_SOURCE = "import base64, pickle\ndef make_task():\n    return pickle.loads(base64.b64decode({!r}))\n"


def run(
    what: "Task | str | Path | None" = None,
    /,
    *,
    home: str | Path | None = None,
    ray: str | None = None,
    **sections: Mapping[str, Any],
) -> "RunResult":
    """Run a federation on this machine, for a `Task` or a plan's file. Each keyword sets keys in a section of the plan.

    With `ray`, a cluster's address or "auto", the peers train there.
    If it ended before its last round, the result's `stopped` says why.
    """
    started, path = time.perf_counter(), Path(what) if isinstance(what, str | Path) else None
    preload(STEWARD)
    tables, known = read_tables(path) if path else {}, {}
    for name, keys in json.loads(json.dumps(sections, default=str)).items():
        both = isinstance(keys, dict) and isinstance(tables.get(name), dict)
        tables[name] = tables[name] | keys if both else keys
    if what is not None and not isinstance(what, str | Path):
        copy = _as_code(what)
        code.adopt([copy])
        known = {copy.path.name: copy.digest}
        tables["task"] = {**tables.get("task", {}), "name": f"{copy.path.name}:make_task"}
        if isinstance(what.data, list):
            tables["local"] = {"peers": len(what.data), **tables.get("local", {})}
    progress = Progress()
    plan = network.checked(make_plan(tables, path, known=known), progress, ray)
    return network.run(Home(home) if home else Home.for_plan(plan), plan, progress, started, ray=ray)


def _as_code(task: "Task") -> code.Copy:
    """A task as the source of a file, so that other processes, and an audit later on, can run it without its script."""
    import cloudpickle

    from ..learning.tasks.parts import Task

    if not isinstance(task, Task):
        raise BadInput(f"run takes a fedledger.Task or the path of a plan, and was given a {type(task).__name__}.")
    script = Path(getattr(sys.modules["__main__"], "__file__", "notebook")).absolute()
    beside = [
        module
        for name, module in list(sys.modules.items())
        if name != "__main__" and getattr(module, "__dict__", {}).get("__file__") == str(script.with_name(f"{name}.py"))
    ]
    try:
        for module in beside:
            cloudpickle.register_pickle_by_value(module)
        pickled = cloudpickle.dumps(task)
    except Exception as error:
        raise BadInput(
            f"the task cannot be passed to the peers' processes: {error}. Make that inside a function."
        ) from None
    finally:
        for module in beside:
            cloudpickle.unregister_pickle_by_value(module)
    path = script.with_name(f"{script.stem}-task.py")
    return code.Copy(path=path, sources={path.stem: _SOURCE.format(base64.b64encode(pickled))})

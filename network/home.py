"""A run's folder: its plan, keys, chain, files, budgets and logs."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout
from platformdirs import user_data_path

from ..common import code
from ..common.errors import BadInput
from ..common.files import Document, Unreadable, make_private, write
from ..plan import SECTIONS, LocalPlan

QUERY_WAIT_S = 600


class Manifest(Document):
    what = "the run's run.json"
    plan: LocalPlan
    contract: str | None = None
    finished: bool = False


class Keys(Document):
    """A local run plays every role, so it holds every key."""

    what = "the run's keys.json"
    owner: str
    reader: str
    raft: str
    aggregators: list[str]
    peers: list[str]


class Live(Document):
    """Where the chain and IPFS of a run in progress answer."""

    what = "the run's live.json"
    rpc: str
    ipfs: str


class Home:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

    @classmethod
    def existing(cls, path: str | Path | None) -> Self:
        """The run in a folder, or the latest one that was started without a folder of its own."""
        if (home := next(cls._newest_first(), None) if path is None else cls(path)) is None:
            raise BadInput("there is no run yet. Start one with `fedledger run`, or name its folder with --home.")
        if not home.exists:
            raise BadInput(f"{home.path} is neither a run's folder nor a member's.")
        code.recall(home.path)
        return home

    @classmethod
    def for_plan(cls, plan: LocalPlan) -> Self:
        """The latest run of this plan if it was interrupted, or else a new folder."""
        last = next((home for home in cls._newest_first() if home._has(plan)), None)
        if last and not last.manifest.finished and not last._lock_is_held():
            return last
        return cls(_runs() / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{secrets.token_hex(2)}")

    @classmethod
    def _newest_first(cls) -> Iterator[Self]:
        manifests = sorted(_runs().glob("*/run.json"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
        return (cls(path.parent) for path in manifests)

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path / "run.json")  # noqa: PTH110  # False, too, where it may not be read.

    @property
    def manifest(self) -> Manifest:
        return Manifest.decode((self.path / "run.json").read_bytes())

    @property
    def keys(self) -> Keys:
        return Keys.decode((self.path / "keys.json").read_bytes())

    def save(self, document: Manifest | Keys | Live) -> None:
        write(
            self.path / {Manifest: "run.json", Keys: "keys.json", Live: "live.json"}[type(document)], document.encode()
        )

    def note(self, **changes: object) -> None:
        self.save(self.manifest.model_copy(update=changes))

    def log(self, name: str) -> Path:
        (self.path / "logs").mkdir(exist_ok=True)
        return self.path / "logs" / f"{name}.log"

    @contextmanager
    def claim(self, plan: LocalPlan) -> Iterator[None]:
        """Hold the folder for a run of `plan`: a new one, or the unfinished one that it holds."""
        if not self.exists:
            make_private(self.path, beside={"lock", "code"})
        with self.hold() as live:
            if live:
                raise BadInput(f"a run is going on in {self.path}. Wait for it, or choose another --home.")
            if not self.exists:
                code.keep(self.path, plan.code)
                self.save(Manifest(plan=plan))
            if self.manifest.finished:
                raise BadInput(f"{self.path} holds a finished run, which is never overwritten. Choose another --home.")
            if changed := _differences(self.manifest.plan, plan):
                raise BadInput(
                    f"{self.path} holds an unfinished run of another plan, with {', '.join(changed)}. "
                    "Resume it by giving --home alone, or choose another --home."
                )
            if changed := _changed_data(self.manifest.plan, plan):
                raise BadInput(
                    f"{' and '.join(changed)} changed since the run in {self.path} began. "
                    "Restore it to resume that run, or choose another --home."
                )
            yield

    @contextmanager
    def hold(self) -> Iterator[Live | None]:
        """Hold the folder, once any query has let go of it. If a run has it, yield where that run answers instead."""
        lock, live, deadline = FileLock(self.path / "lock"), self.path / "live.json", time.monotonic() + QUERY_WAIT_S
        while True:
            try:
                lock.acquire(timeout=0.1)
                break
            except Timeout:
                if time.monotonic() > deadline:
                    raise BadInput(f"another fedledger command keeps using {self.path}.") from None
            try:
                found = Live.decode(live.read_bytes())
            except FileNotFoundError:
                continue
            yield found
            return
        try:
            live.unlink(missing_ok=True)
            yield None
        finally:
            live.unlink(missing_ok=True)
            lock.release()

    def _has(self, plan: LocalPlan) -> bool:
        try:
            stored = self.manifest.plan
            return not _differences(stored, plan) and not _changed_data(stored, plan)
        except Unreadable:
            return False

    def _lock_is_held(self) -> bool:
        try:
            with FileLock(self.path / "lock", timeout=0):
                return False
        except Timeout:
            return True


def _runs() -> Path:
    return Path(os.environ.get("FEDLEDGER_RUNS") or user_data_path("fedledger") / "runs")


def _differences(stored: LocalPlan, given: LocalPlan) -> list[str]:
    old, new = (plan.model_dump(include=set(SECTIONS)) for plan in (stored, given))
    changed = [f"{name}.{key} = {value}" for name in old for key, value in old[name].items() if value != new[name][key]]
    changed += [f"another {file}" for file, digest in stored.code.items() if given.code.get(file, digest) != digest]
    return changed or (["its behaviours in another order"] if stored.local.cast != given.local.cast else [])


def _changed_data(stored: LocalPlan, given: LocalPlan) -> list[str]:
    changed = [what for what, found in stored.fingerprints.items() if given.fingerprints.get(what) != found]
    if stored.table != given.table:
        return ["the validation data"]
    return changed or (["the place of the data"] if stored.budgets != given.budgets else [])

"""The typed federation.toml. It imports nothing heavy, so that a bad plan is refused at once."""

import os
from pathlib import Path

from pydantic import Field

from ..common.code import file_of
from ..common.files import Data
from .local import Local
from .section import MAX_PEERS, MAX_WEIGHTS, Section
from .task import DEFAULTS, FILES, Task
from .terms import WEI, Aggregation, Pay, Round
from .training import Privacy, Training

__all__ = ["DEFAULTS", "MAX_PEERS", "MAX_WEIGHTS", "SECTIONS", "WEI", "LocalPlan", "Plan", "Task"]


class Plan(Data):
    """What the owner publishes and every member works by."""

    task: Task
    training: Training
    privacy: Privacy
    aggregation: Aggregation
    pay: Pay
    round: Round
    code: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each file that the plan names as `file.py:name`."""
    table: str = ""
    """A table's schema as JSON, once the owner has fitted it."""


class LocalPlan(Plan):
    local: Local
    folder: Path = Path()
    """What the plan's paths are relative to."""
    fingerprints: dict[str, str] = Field(default_factory=dict)
    """Of a user's records, as a run first read them."""
    budgets: list[Path] = Field(default_factory=list)
    """The budget of each site's data set."""
    unset: list[str] = Field(default_factory=list)
    """The waits under [round] that were left to their defaults, which a run stretches to fit its size."""

    @property
    def published(self) -> Plan:
        """Without [local], and without a path of the owner's."""
        parts = {name: getattr(self, name) for name in Plan.model_fields}
        parts |= {"task": self.task.model_copy(update=dict.fromkeys(FILES)), "code": {}}
        for name, section in parts.items():
            if isinstance(section, Section) and (references := section.references):
                parts["code"] |= {Path(file).name: self.code[file] for file in map(file_of, references)}
                bare = {key: Path(value).name for key, value in section if value in references}
                parts[name] = section.model_copy(update=bare)
        return Plan(**parts)

    def path(self, name: str) -> Path:
        """A file that the plan names."""
        return self.folder / os.path.expanduser(name)  # noqa: PTH111  # It leaves an unknown ~name alone.


SECTIONS: dict[str, type[Section]] = {
    name: kind
    for name, field in LocalPlan.model_fields.items()
    if isinstance(kind := field.annotation, type) and issubclass(kind, Section)
}

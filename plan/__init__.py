"""The typed federation.toml. It imports nothing heavy, so that a bad plan is refused at once."""

from pathlib import Path

from pydantic import Field

from ..common.files import Data
from .local import Local
from .section import MAX_PEERS, Section
from .task import DEFAULTS, Task
from .terms import WEI, Aggregation, Pay, Round
from .training import Privacy, Training

__all__ = ["DEFAULTS", "MAX_PEERS", "SECTIONS", "WEI", "LocalPlan", "Plan", "Task"]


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


class LocalPlan(Plan):
    local: Local
    folder: Path = Path()
    """What the plan's paths are relative to."""

    @property
    def published(self) -> Plan:
        return Plan(**{name: getattr(self, name) for name in Plan.model_fields})


SECTIONS: dict[str, type[Section]] = {
    name: kind
    for name, field in LocalPlan.model_fields.items()
    if isinstance(kind := field.annotation, type) and issubclass(kind, Section)
}

"""The section [task], and what each task uses where the plan is silent."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from .section import Section, named

FILES = ("validation", "test", "start")
"""Keys that name the owner's files. They are not published."""
TABLE_KEYS = ("label", "validation", "test", "person", "positive", "problem", "ignore", "numbers", "categories")

Text = Annotated[str, Field(min_length=1)]


class Task(Section):
    name: Annotated[Text, named("digits", "fashion-mnist", "table")] = "digits"
    model: Literal["linear", "mlp", "cnn", "histograms"] | None = None
    start: Text | None = None
    """An exported model, as the first one."""
    label: Text | None = None
    validation: Text | None = None
    test: Text | None = None
    person: Text | None = None
    positive: Text | None = None
    problem: Literal["auto", "classification", "regression"] = "auto"
    ignore: list[str] = Field(default_factory=list)
    numbers: list[str] = Field(default_factory=list)
    categories: list[str] = Field(default_factory=list)

    @field_validator("positive", mode="before")
    @classmethod
    def _as_text(cls, value: Any) -> Any:
        return str(value).lower() if isinstance(value, int | float) else value

    @property
    def is_public(self) -> bool:
        """Whether its records are a built-in public data set."""
        return self.name in ("digits", "fashion-mnist")


@dataclass(frozen=True)
class Defaults:
    """What a task uses where the plan is silent. The first model is the default one."""

    models: tuple[str | None, ...]
    peers: int
    private: dict[str, float]
    plain: dict[str, float]


DEFAULTS = {
    "digits": Defaults(
        models=("linear", "mlp"),
        peers=4,
        private={"rounds": 10, "steps": 4, "batch": 256, "lr": 2.0},
        plain={"rounds": 10, "steps": 10, "batch": 64, "lr": 0.2},
    ),
    "fashion-mnist": Defaults(
        models=("mlp", "cnn", "linear", "histograms"),
        peers=10,
        private={"rounds": 20, "steps": 12, "batch": 512, "lr": 2.0},
        plain={"rounds": 20, "steps": 91, "batch": 64, "lr": 0.1},
    ),
    "table": Defaults(
        models=("linear", "mlp"),
        peers=4,
        private={"rounds": 10, "steps": 8, "batch": 1024, "lr": 0.5},
        plain={"rounds": 10, "steps": 20, "batch": 256, "lr": 0.3},
    ),
}
OWN = Defaults(
    models=(None,),
    peers=4,
    private={"rounds": 10, "steps": 8, "batch": 256, "lr": 1.0},
    plain={"rounds": 10, "steps": 20, "batch": 64, "lr": 0.1},
)
"""For a user's own task."""

"""The section [task], and what each task uses where the plan is silent."""

from dataclasses import dataclass
from typing import Annotated, Literal

from .section import Section, named


class Task(Section):
    name: Annotated[str, named("digits", "fashion-mnist", "table")] = "digits"
    model: Literal["linear", "mlp", "cnn"]


@dataclass(frozen=True)
class Defaults:
    """What a built-in task uses where the plan is silent. The first model is the default one."""

    models: tuple[str, ...]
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
        models=("mlp", "cnn", "linear"),
        peers=10,
        private={"rounds": 20, "steps": 12, "batch": 512, "lr": 2.0},
        plain={"rounds": 20, "steps": 91, "batch": 64, "lr": 0.1},
    ),
}

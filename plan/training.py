"""The sections [training] and [privacy]: what a peer does with its records."""

from typing import Literal

from pydantic import Field

from .section import Count, Section

MAX_PRIVATE_STEPS = 200_000


class Training(Section):
    rounds: int = Field(ge=1, le=10_000)
    steps: int = Field(ge=1, le=10_000)
    batch: Count
    lr: float = Field(gt=0)
    epochs: float | None = Field(default=None, gt=0, le=1000)
    """Takes the place of `steps`."""
    optimiser: Literal["sgd", "adam"] = "sgd"
    momentum: float | None = Field(default=None, ge=0, lt=1)
    schedule: Literal["constant", "cosine"] = "constant"
    clip: float | None = Field(default=None, ge=1e-3, le=1e6)
    proximal: float = Field(default=0.0, ge=0)
    precision: Literal["float32", "mixed"] = "float32"
    batch_norm: Literal["train", "frozen"] = "train"


class Privacy(Section):
    mode: Literal["record", "off"] = "record"
    epsilon: float = Field(default=4.0, ge=0.05, le=100)
    delta: float = Field(default=1e-5, ge=1e-10, le=1e-3)
    secure: Literal["off"] = "off"

"""The sections [training] and [privacy]: what a peer does with its records."""

from typing import Literal

from pydantic import Field

from .section import Count, Section


class Training(Section):
    rounds: int = Field(ge=1, le=10_000)
    steps: int = Field(ge=1, le=10_000)
    batch: Count
    lr: float = Field(gt=0)


class Privacy(Section):
    mode: Literal["record", "off"] = "record"
    epsilon: float = Field(default=4.0, ge=0.05, le=100)
    delta: float = Field(default=1e-5, ge=1e-10, le=1e-3)
    secure: Literal["off"] = "off"

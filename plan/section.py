"""What every section of the plan has in common."""

import json
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from ..common import code
from ..common.files import Data

MAX_PEERS = 1000

Count = Annotated[int, Field(ge=1, le=1_000_000)]


class Section(Data):
    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans(cls, value: Any) -> Any:
        if isinstance(value, bool):  # They would pass for 0 and 1.
            raise ValueError("it takes neither true nor false")
        return value


def named(*names: str) -> AfterValidator:
    """For a string that is one of these names, or `file.py:name` for a user's own."""

    def check(value: str) -> str:
        if value not in names and not code.is_reference(value):
            hint = suggest(value, names)
            raise Unknown(hint if hint.endswith("?") else f"{hint} Your own is named as file.py:name.")
        return value

    return AfterValidator(check)


class Unknown(ValueError):
    """A name that stands for nothing. The message says what would."""


def suggest(wrong: object, choices: Iterable[object]) -> str:
    names = [str(choice) for choice in choices]
    close = get_close_matches(str(wrong).strip().lower()[:100], names, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"Use one of: {', '.join(names)}."


def show(value: object) -> str:
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:60]}..."

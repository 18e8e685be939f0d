"""What every section of the plan has in common."""

import json
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from ..common import code
from ..common.files import Data

MAX_PEERS = 1000
MAX_WEIGHTS = 100_000_000  # That are trained. An update is then 400 MB, and SQLite keeps one of up to 1 GB.

Count = Annotated[int, Field(ge=1, le=1_000_000)]


class Section(Data):
    @field_validator("*", mode="before")
    @classmethod
    def _no_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        # They would pass for 0 and 1.
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("it takes neither true nor false")
        return value

    @property
    def references(self) -> list[str]:
        """Each `file.py:name` in it, at any depth."""
        return [text for text in _texts(self.model_dump()) if code.is_reference(text)]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _texts(part)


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

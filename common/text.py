"""Users' text, made harmless for a terminal or a spreadsheet."""

from typing import Any


def printable(text: str) -> str:
    """With control characters spelled out, so that they cannot steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

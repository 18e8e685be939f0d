"""Which spellings stand for the same column or the same value."""

import re
import unicodedata
from collections.abc import Iterable

UNKNOWN = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "?", ".", "-", "--", "\u2013", "\u2014")
UNKNOWN += ("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!")  # A spreadsheet's errors.
MISSING = (*UNKNOWN, "none", "missing", "unknown")
"""The last three can also be a class."""
YES, NO = ("1", "true", "yes", "y", "positive"), ("0", "false", "no", "n", "negative")
_SYNONYMS = (YES, NO, MISSING, ("m", "male"), ("f", "female"))

_NUMBER = re.compile(r"\+?(-?)0*(\d+)(?:[.,](?=\d)(\d*[1-9])?0*)?")
_GROUPED = re.compile(r"[1-9]\d{0,2},\d{3}")
_INVISIBLE = dict.fromkeys([0xAD, 0x200B, 0x200E, 0x200F, 0x2060, 0xFEFF]) | {0x2018: "'", 0x2019: "'", 0x2212: "-"}


def _folded(text: str) -> str:
    plain = text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_INVISIBLE)
    return " ".join(plain.casefold().split())


def name_key(name: str) -> str:
    return re.sub(r"[ _]|(?<=\w)-(?=[^\W\d])", "", _folded(name))


def value_key(value: str) -> str:
    key = _folded(value)
    if len(key) < 100 and (number := _NUMBER.fullmatch(key)) and not _GROUPED.fullmatch(key):
        return f"{number[1]}{number[2]}.{number[3]}" if number[3] else number[1] + number[2]
    return key


def places(values: Iterable[str]) -> dict[str, int]:
    """The place of each value by its key, and by its synonyms where no other value is one of them."""
    found = {value_key(value): place for place, value in enumerate(values)}
    for words in _SYNONYMS:
        if len(known := [found[word] for word in words if word in found]) == 1:
            found |= dict.fromkeys(words, known[0])
    return found

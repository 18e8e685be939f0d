"""A node's log, as text or as one JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime
from enum import StrEnum

from .output import printable


class Style(StrEnum):
    text = "text"
    json = "json"


def log_to_stderr(style: Style, node: str) -> None:
    class Formatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
            entry = {"time": time, "level": record.levelname.lower(), "node": node, "message": super().format(record)}
            return json.dumps(entry) if style == Style.json else printable(" ".join(entry.values()))

    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("fedledger").setLevel(logging.INFO)

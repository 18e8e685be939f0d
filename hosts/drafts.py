"""The owner's copy of what it will publish. Its node then needs neither the plan's files nor its code."""

from pathlib import Path

from ..common.files import Document, write
from ..node.founder import Draft
from ..plan import Plan

FOLDER = "draft"


class Sizes(Document):
    what = "the owner's draft/sizes.json"
    max_file_bytes: int


def save(home: Path, draft: Draft) -> None:
    (folder := home / FOLDER).mkdir(exist_ok=True)
    for name, data in ("model", draft.model), ("frozen", draft.frozen or b""), ("validation", draft.validation):
        write(folder / f"{name}.safetensors", data)
    write(folder / "sizes.json", Sizes(max_file_bytes=draft.max_file_bytes).encode())


def load(home: Path, plan: Plan) -> Draft:
    model, frozen, validation = (
        (home / FOLDER / f"{name}.safetensors").read_bytes() for name in ("model", "frozen", "validation")
    )
    return Draft(plan, model, frozen or None, validation, max_file_bytes(home))


def max_file_bytes(home: Path) -> int:
    return Sizes.decode((home / FOLDER / "sizes.json").read_bytes()).max_file_bytes

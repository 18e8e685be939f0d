"""Files that a user names for a result."""

import os
from pathlib import Path

from ..common.errors import BadInput


def vacant(given: str | Path, force: bool) -> Path:
    """The path, if writing there loses nothing that the user has not given up."""
    path = Path(given).expanduser()
    if not path.parent.is_dir():
        raise BadInput(f"there is no folder {path.parent}.")
    if os.path.lexists(path):
        if path.is_symlink() or not path.is_file():
            raise BadInput(f"{path} is a folder, a link or a device. Give a file's name.")
        if not force:
            raise BadInput(f"{path} exists. Choose another name, or replace it with --force.")
    return path

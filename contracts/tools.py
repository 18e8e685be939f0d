"""The contract's development tools, at pinned versions. Run as `python contracts/tools.py forge|solhint ARGUMENTS`."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

# Pyright cannot follow the editable install that makes the repository's root the package.
from fedledger.common.files import write  # pyright: ignore[reportMissingImports]
from fedledger.network.programs import foundry, from_npm, node  # pyright: ignore[reportMissingImports]

SOLC_VERSION = "0.8.39"
SOLHINT_VERSION = "6.2.4"
FOLDER = Path(__file__).resolve().parent


def solc() -> Path:
    """A program that behaves as the native compiler does."""
    command = shlex.join(map(str, [node(), FOLDER / "solc.js", from_npm("solc", SOLC_VERSION, "index.js")]))
    launcher = FOLDER / "cache" / "solc"
    launcher.parent.mkdir(exist_ok=True)
    write(launcher, f'#!/bin/sh\nexec {command} "$@"\n'.encode())
    launcher.chmod(0o755)
    return launcher


def forge(*arguments: str) -> int:
    return subprocess.call([foundry("forge"), *arguments], cwd=FOLDER, env={**os.environ, "FOUNDRY_SOLC": str(solc())})


def solhint(*arguments: str) -> int:
    script = from_npm("solhint", SOLHINT_VERSION, "solhint.js")
    return subprocess.call([node(), script, "--disc", "--noPoster", *arguments], cwd=FOLDER)  # No update check.


if __name__ == "__main__":
    sys.exit({"forge": forge, "solhint": solhint}[sys.argv[1]](*sys.argv[2:]))

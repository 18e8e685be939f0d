"""The contract's development tools, at pinned versions: `python contracts/tools.py forge|solhint|slither ARGUMENTS`."""

import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

from platformdirs import user_cache_path

from fedledger.common.files import write
from fedledger.network.programs import foundry, from_npm, node

SOLC_VERSION = "0.8.39"
SOLHINT_VERSION = "6.2.4"
SLITHER_VERSION = "0.11.6"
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
    return subprocess.call([foundry("forge"), *arguments], cwd=FOLDER, env=_with_forge())


def solhint(*arguments: str) -> int:
    script = from_npm("solhint", SOLHINT_VERSION, "solhint.js")
    return subprocess.call([node(), script, "--disc", "--noPoster", *arguments], cwd=FOLDER)  # No update check.


def slither(*arguments: str) -> int:
    """It has an environment of its own, since it needs an older web3 than ours."""
    folder = user_cache_path("fedledger") / "programs" / f"slither-{SLITHER_VERSION}"
    if not (folder / "complete").exists():
        print(f"Fetching slither {SLITHER_VERSION} into {folder} (first use only)", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        options = ("--quiet", "--disable-pip-version-check")
        subprocess.check_call([folder / "bin/pip", "install", *options, f"slither-analyzer=={SLITHER_VERSION}"])
        (folder / "complete").touch()
    return subprocess.call([folder / "bin/slither", ".", *arguments], cwd=FOLDER, env=_with_forge())


def _with_forge() -> dict[str, str]:
    """An environment that has our Forge on its path, and gives it our compiler."""
    path = os.pathsep.join([str(foundry("forge").parent), *os.get_exec_path()])
    return {**os.environ, "PATH": path, "FOUNDRY_SOLC": str(solc())}


if __name__ == "__main__":
    sys.exit({"forge": forge, "solhint": solhint, "slither": slither}[sys.argv[1]](*sys.argv[2:]))

"""The outside programs, fetched by package name into the user's cache folder on first use."""

import os
import platform
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

from ..common.child import tethered
from ..common.errors import BadInput, FedledgerError

FOUNDRY_VERSION = "1.7.1"
KUBO_VERSION = "0.40.1"
NODE_VERSION = "22.22.3"
FETCH_TIMEOUT_S = 1800

_PROCESSORS = {"x86_64": "amd64", "aarch64": "arm64", "arm64": "arm64"}


def anvil() -> Path:
    """Anvil, or the program that FEDLEDGER_ANVIL names."""
    return _chosen("FEDLEDGER_ANVIL", f"Anvil {FOUNDRY_VERSION}", lambda: foundry("anvil"))


def kubo() -> Path:
    """Kubo's `ipfs`, or the program that FEDLEDGER_KUBO names."""
    return _chosen("FEDLEDGER_KUBO", f"Kubo {KUBO_VERSION}", lambda: _from_conda("kubo", KUBO_VERSION, "bin/ipfs"))


def node() -> Path:
    return _from_conda("nodejs", NODE_VERSION, "bin/node")


def foundry(tool: str) -> Path:
    """One of Foundry's programs. Its package for this platform holds a binary that runs without Node.js."""
    if sys.platform not in ("linux", "darwin") or platform.machine() not in _PROCESSORS:
        raise FedledgerError(f"{tool} has no build for {sys.platform} on {platform.machine()}.")
    package = f"@foundry-rs/{tool}-{sys.platform}-{_PROCESSORS[platform.machine()]}"
    return from_npm(package, FOUNDRY_VERSION, f"bin/{tool}")


def from_npm(package: str, version: str, file: str) -> Path:
    """A file of an npm package, installed with its dependencies. No package's install script is run."""

    def install(folder: Path) -> None:
        options = ("--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier")
        places = ("--prefix", folder, "--cache", folder / "downloads")
        command = [node(), node().with_name("npm"), "install", *options, *places, f"{package}@{version}"]
        with tethered("npm", command, folder / "npm.log") as npm:
            if npm.process.wait(FETCH_TIMEOUT_S) != 0:
                npm.check()

    return _cached(package, version, f"node_modules/{package}/{file}", install, first=node)


def _from_conda(package: str, version: str, file: str) -> Path:
    def install(folder: Path) -> None:
        import asyncio

        import rattler

        async def solve_and_link() -> None:
            records = await rattler.solve(
                ["conda-forge"],
                [f"{package}=={version}"],
                gateway=rattler.Gateway(folder / "downloads"),
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(records, folder, cache_dir=folder / "downloads", show_progress=False)

        asyncio.run(asyncio.wait_for(solve_and_link(), FETCH_TIMEOUT_S))

    return _cached(package, version, file, install)


def _chosen(setting: str, what: str, fetched: Callable[[], Path]) -> Path:
    if named := os.environ.get(setting):
        if (found := shutil.which(named)) is None:
            raise BadInput(f"{setting} names {named}, which is not an executable file. Correct it, or unset it.")
        return Path(found).absolute()
    try:
        return fetched()
    except FedledgerError as error:
        raise FedledgerError(f"{error}\nTo use your own copy of {what} instead, set {setting} to its path.") from error


def _cached(
    package: str, version: str, file: str, install: Callable[[Path], None], first: Callable[[], object] = lambda: None
) -> Path:
    """A file in the package's own folder, which counts only once `install` has run to its end.

    `first` fetches what `install` needs, under a progress display of its own.
    """
    folder = user_cache_path("fedledger") / "programs" / f"{package.rpartition('/')[2]}-{version}"
    path, marker = folder / file, folder / "complete"
    if marker.exists() and path.exists():
        return path

    from filelock import FileLock
    from rich.console import Console

    first()
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    console.print(f"Fetching {package} {version} into {folder} (first use only)")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with console.status(package), FileLock(f"{folder}.lock", timeout=FETCH_TIMEOUT_S):
            if not (marker.exists() and path.exists()):  # Another run may have fetched it during the wait.
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                install(folder)
                shutil.rmtree(folder / "downloads")
                path.stat()
                marker.touch()
    except Exception as error:  # Rattler's errors share no base class.
        raise FedledgerError(f"could not fetch {package} {version}: {str(error) or type(error).__name__}") from error
    return path

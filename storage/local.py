"""A Kubo node for one machine, which never joins or calls the public network."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..common import files
from ..common.child import tethered

# The daemon runs offline. These settings would keep the repository private even if it were started without that flag.
_SETTINGS = {
    "Addresses": {"API": "/ip4/127.0.0.1/tcp/0", "Gateway": [], "Swarm": []},
    "AutoConf": {"Enabled": False},
    "AutoTLS": {"Enabled": False},
    "Bootstrap": [],
    "Discovery": {"MDNS": {"Enabled": False}},
    "Plugins": {"Plugins": {"telemetry": {"Disabled": True}}},
    "Provide": {"Enabled": False},
    "Routing": {"Type": "none"},
    "Version": {"SwarmCheckEnabled": False},
}


@contextmanager
def local_kubo(program: Path, folder: Path, log: Path) -> Iterator[str]:
    """Run Kubo on the repository in `folder`, which is made if there is none, and yield the URL of its API."""
    if not (folder / "config").exists():
        _create(program, folder, log)
    # A killed daemon leaves its api file behind, so the port is read from the log, which is new.
    with tethered("Kubo", [program, "daemon", "--offline", "--migrate=false"], log, _environment(folder)) as kubo:
        ready = re.compile(r"RPC API server listening on /ip4/127\.0\.0\.1/tcp/(\d+)\n.*Daemon is ready", re.DOTALL)
        port = kubo.wait_for(lambda: ready.search(log.read_text(errors="replace")))[1]
        yield f"http://127.0.0.1:{port}"


def _create(program: Path, folder: Path, log: Path) -> None:
    """Build the repository beside `folder`, and move it there once it is whole."""
    draft = folder.with_name(f".{folder.name}.new")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(mode=0o700, parents=True)
    command = [program, "init", "--empty-repo", "--profile=test,autoconf-off"]
    with tethered("Kubo", command, log, _environment(draft)) as init:
        if init.wait_for(init.process.poll) != 0:
            init.check()
    config = json.loads((draft / "config").read_bytes()) | _SETTINGS
    for mount in config["Datastore"]["Spec"]["mounts"]:
        if mount["mountpoint"] == "/blocks":
            mount["sync"] = True  # The chain will name these blocks, so they must outlast a power cut.
    files.write(draft / "config", json.dumps(config, indent=2).encode())
    draft.replace(folder)


def _environment(folder: Path) -> dict[str, str]:
    return {"IPFS_PATH": str(folder.absolute()), "IPFS_TELEMETRY": "off", "OTEL_TRACES_EXPORTER": "none"}

"""A Kubo node, alone or in a private swarm, which never joins or calls the public network."""

import json
import os
import re
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..common import files
from ..common.child import tethered
from ..common.errors import BadInput
from .rpc import tcp_address

_KEY_HEAD = "/key/swarm/psk/1.0.0/\n/base16/\n"
# With these a node looks for nobody and announces nothing. It knows only the nodes that it is told to dial.
_SETTINGS = {
    "AutoConf": {"Enabled": False},
    "AutoNAT": {"ServiceMode": "disabled"},
    "AutoTLS": {"Enabled": False},
    "Bootstrap": [],
    "Discovery": {"MDNS": {"Enabled": False}},
    "DNS": {"Resolvers": {}},
    # Raw blocks alone, so that no file becomes a web page with the API's origin, and no other page may read one.
    "Gateway": {
        "DeserializedResponses": False,
        "HTTPHeaders": {"Access-Control-Allow-Origin": []},
        "MaxConcurrentRequests": 0,
        "NoDNSLink": True,
        "NoFetch": True,
        "RetrievalTimeout": "0s",
    },
    "HTTPRetrieval": {"Enabled": False},
    # Broadcast control would keep a want from nodes that have not sent a block yet.
    "Internal": {"Bitswap": {"BroadcastControl": {"Enable": False}}},
    "Plugins": {"Plugins": {"telemetry": {"Disabled": True}}},
    "Provide": {"Enabled": False},
    "Routing": {"Type": "none"},
    "Swarm": {
        "ConnMgr": {"Type": "none"},
        "DisableNatPortMap": True,
        "EnableHolePunching": False,
        "RelayClient": {"Enabled": False},
        "RelayService": {"Enabled": False},
        "Transports": {"Network": dict.fromkeys(["QUIC", "Relay", "WebRTCDirect", "WebTransport", "Websocket"], False)},
    },
    "Version": {"SwarmCheckEnabled": False},
}


@dataclass(frozen=True)
class Swarm:
    """The key that admits a node to a private swarm, and the address on which this one listens for the others."""

    key: str = field(repr=False)
    host: str
    port: int

    def __post_init__(self) -> None:
        if not re.fullmatch(re.escape(_KEY_HEAD) + r"[0-9a-fA-F]{64}\s*", self.key):
            raise BadInput("The swarm key should be three lines: /key/swarm/psk/1.0.0/, /base16/ and 64 hex digits.")


def new_swarm_key() -> str:
    """The text of a swarm.key file."""
    return f"{_KEY_HEAD}{secrets.token_hex(32)}\n"


def node_id(program: Path, folder: Path, log: Path) -> str:
    """The identity of the repository in `folder`, which is made if there is none."""
    _create(program, folder, log)
    return _config(folder)["Identity"]["PeerID"]


@contextmanager
def local_kubo(
    program: Path, folder: Path, log: Path, swarm: Swarm | None = None, api: tuple[str, int] = ("127.0.0.1", 0)
) -> Iterator[str]:
    """Run Kubo on the repository in `folder`, which is made if there is none, and yield the URL of its API.

    Without `swarm` it is offline. Whoever can reach `api` controls the node.
    """
    _create(program, folder, log)
    host = _bindable(api[0])
    listen = [tcp_address(_bindable(swarm.host), swarm.port)] if swarm else []
    addresses = {"API": tcp_address(host, api[1]), "Gateway": [], "Swarm": listen}
    old = _config(folder)
    if (config := old | _SETTINGS | {"Addresses": addresses}) != old:
        files.write(folder / "config", json.dumps(config, indent=2).encode())
    # The last option serves the gateway, with the settings above, on the API's port.
    command, environment = [program, "daemon", "--migrate=false", "--unrestricted-api"], _environment(folder)
    if swarm:
        files.write(folder / "swarm.key", swarm.key.encode())
        # With ports reused, a taken one goes unnoticed, and two nodes that dial each other at once both fail.
        environment |= {"LIBP2P_FORCE_PNET": "1", "LIBP2P_TCP_REUSEPORT": "false"}
    else:
        command.append("--offline")
        # It shares the cores with a whole federation, and Go's spare threads would spin on them.
        environment["GOMAXPROCS"] = str(max(1, (os.cpu_count() or 1) // 4))
    # A killed daemon leaves its api file behind, so the port is read from the log, which is new.
    with tethered("Kubo", command, log, environment) as kubo:
        ready = re.compile(r"RPC API server listening on /ip[46]/[^/]+/tcp/(\d+)\n.*Daemon is ready", re.DOTALL)
        port = kubo.wait_for(lambda: ready.search(log.read_text(errors="replace")))[1]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _create(program: Path, folder: Path, log: Path) -> None:
    """Unless there is a repository, build one beside `folder`, and move it there once it is whole."""
    if (folder / "config").exists():
        return
    draft = folder.with_name(f".{folder.name}.new")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(mode=0o700, parents=True)
    command = [program, "init", "--empty-repo", "--profile=test,autoconf-off"]
    with tethered("Kubo", command, log, _environment(draft)) as init:
        if init.wait_for(init.process.poll) != 0:
            init.check()
    config = _config(draft) | _SETTINGS
    for mount in config["Datastore"]["Spec"]["mounts"]:
        if mount["mountpoint"] == "/blocks":
            mount["sync"] = True  # The chain will name these blocks, so they must outlast a power cut.
    files.write(draft / "config", json.dumps(config, indent=2).encode())
    draft.replace(folder)


def _config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config").read_bytes())


def _bindable(host: str) -> str:
    """The IP address of a host, since Kubo cannot listen on a name."""
    try:
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0])[4][0])  # IPv4 if it has both.
    except (OSError, UnicodeError) as error:
        raise BadInput(f"IPFS cannot listen on {host!r}: {error}") from None


def _environment(folder: Path) -> dict[str, str]:
    return {"IPFS_PATH": str(folder.absolute()), "IPFS_TELEMETRY": "off", "OTEL_TRACES_EXPORTER": "none"}

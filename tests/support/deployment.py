"""An owner, three aggregators and some peers, each a process with its own folder, talking over loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from random import SystemRandom

from typer.testing import CliRunner

from fedledger import FedledgerError
from fedledger.cli.app import app

PROGRAM = str(Path(sys.executable).with_name("fedledger"))
AGGREGATORS = ["agg-1", "agg-2", "agg-3"]


def free_pair():
    """A port that is free, with the next, and below those that the system hands out."""
    while True:
        port = SystemRandom().randrange(15_000, 30_000, 2)
        with (
            suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return port


class Deployment:
    """`create` has run. Use it in a `with`, call `populate`, and then `start` unless --start-with was given."""

    def __init__(self, folder, *options):
        self.folder, self.nodes, self.port = folder, {}, free_pair()
        self.owner_address = self("owner", "create", "--host", "127.0.0.1", "--port", self.port, *options)["address"]

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        for name in list(self.nodes):
            self.kill(name)
        if failed:
            for log in sorted(self.folder.glob("*.log")):
                print(f"--- {log.name}", *log.read_text().splitlines()[-15:], sep="\n")

    def __call__(self, name, *words):
        """A member's command, run in this process to save its imports. Gives its JSON, or raises what it raised."""
        arguments = [*map(str, words), "--home", str(self.folder / name), "--json"]
        done = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    def populate(self, peers):
        self.run("owner")
        for name in AGGREGATORS:
            self.add(name, "aggregator")
        for number in range(1, peers + 1):
            self.add(f"peer-{number}", "peer", "--shard", f"{number}/4")

    def add(self, name, role, *options, run=True):
        invite = self.folder / f"{name}.invite"
        self("owner", "invite", name, "--role", role, "--out", invite, *["--records", 1000] * (role == "peer"))
        place = ["--host", "127.0.0.1", "--port", free_pair()] * (role == "aggregator")
        joined = self(name, "join", invite, "--wait", 120, *place, *options)
        if run and role != "auditor":
            self.run(name)
        return joined

    def run(self, name):
        with (self.folder / f"{name}.log").open("ab") as log:
            command = [PROGRAM, "node", "--home", self.folder / name, "--log", "json"]
            self.nodes[name] = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ)

    def kill(self, name):
        node = self.nodes.pop(name)
        node.kill()
        node.wait()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait(self, condition, timeout_s=180):
        """The first status, as the owner sees it, that meets the condition."""
        deadline, status = time.monotonic() + timeout_s, None
        while time.monotonic() < deadline:
            with suppress(FedledgerError):
                if condition(status := self("owner", "status")):
                    return status
            time.sleep(0.3)
        raise AssertionError(f"the federation did not get there: {status}")

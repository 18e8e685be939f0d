"""Real Kubo nodes, with a view of their disks and processes."""

import base64
import os
import random
import socket
import subprocess
from contextlib import closing, contextmanager, suppress

import psutil

from fedledger.common.cid import LEAF, name_of
from fedledger.network.programs import kubo
from fedledger.storage.blobs import Blobs
from fedledger.storage.local import Swarm, local_kubo, node_id


class Node:
    def __init__(self, folder, url, swarm):
        self.repository, self.url, self.blobs = folder / "ipfs", url, Blobs(url)
        self.swarm, self.id = swarm, node_id(kubo(), self.repository, folder / "log")

    def connect(self, other):
        return self.blobs.connect(other.swarm.host, other.swarm.port, other.id)

    def ipfs(self, *arguments, data=b""):
        environment = os.environ | {"IPFS_PATH": str(self.repository)}
        return subprocess.check_output([kubo(), *arguments], input=data, env=environment).decode().strip()

    def path_of(self, block):
        key = base64.b32encode(name_of(block, LEAF)[2:]).decode().rstrip("=")
        return self.repository / "blocks" / key[-3:-1] / f"{key}.data"

    @property
    def process(self):
        daemons = children_with(psutil.Process(), "daemon")
        return next(child for child in daemons if child.environ()["IPFS_PATH"] == str(self.repository))


@contextmanager
def running(folder, swarm=None):
    with (
        local_kubo(kubo(), folder / "ipfs", folder / "log", swarm) as url,
        closing((node := Node(folder, url, swarm)).blobs),
    ):
        yield node


def swarm_of(key):
    with socket.create_server(("127.0.0.1", 0)) as free:
        return Swarm(key, *free.getsockname())


def noise(size):
    return random.Random(size).randbytes(size)


def children_with(parent, word):
    """Those with the word in their command line. One that has died, and is not yet waited for, has none."""
    for child in parent.children():
        with suppress(psutil.NoSuchProcess):
            if word in " ".join(child.cmdline()):
                yield child

"""docker-compose.yml on a real Docker engine: `make test-compose`. The file's name keeps it out of `make test`."""

import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

ROOT = Path(__file__).parents[2]
IMAGE = os.environ.get("FEDLEDGER_IMAGE", "fedledger")
AGGREGATORS = [f"aggregator-{n}" for n in range(1, 4)]
PEERS = [f"peer-{n}" for n in range(1, 7)]
SERVICES = ["chain", "ipfs", "gateway", *AGGREGATORS, *PEERS]
OWN_RECORDS = {"peer-1": 211, "peer-2": 223, "clinic": 227}
PATIENCE_S = 900

# More rounds than the tests get through, so the owner closes it. The deadline is long enough for no peer to miss one.
PLAN = """
task = { name = "digits" }
training = { rounds = 10000, steps = 1, batch = 128, lr = 0.5 }
privacy = { epsilon = 6.0 }
round = { deadline_s = 1800 }
"""
PROBE = """
import json, socket, sys
from concurrent.futures import ThreadPoolExecutor
def reaches(target):
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex(tuple(target)) == 0
targets = json.loads(sys.argv[1])
print(json.dumps([target for target, ok in zip(targets, ThreadPoolExecutor(32).map(reaches, targets)) if ok]))
"""


class Project:
    """A copy of the compose files, with a name, a port and a .env of its own."""

    def __init__(self, folder, settings):
        self.folder = folder
        shutil.copy(ROOT / "docker-compose.yml", folder)
        shutil.copytree(ROOT / "docker", folder / "docker")
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        name = f"fedledger-test-{secrets.token_hex(4)}"
        settings = {"COMPOSE_PROJECT_NAME": name, "FEDLEDGER_IMAGE": IMAGE, "FEDLEDGER_PORT": self.port, **settings}
        (folder / ".env").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))

    def attempt(self, *command, **settings):
        env = {key: value for key, value in os.environ.items() if not key.startswith(("FEDLEDGER_", "COMPOSE_"))}
        return subprocess.run(
            command, cwd=self.folder, env=env | settings, capture_output=True, text=True, timeout=PATIENCE_S
        )

    def run(self, *command):
        done = self.attempt(*command)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def compose(self, *arguments):
        return self.run("docker", "compose", *arguments)

    def inside(self, service, *command):
        return self.compose("exec", "-T", service, *command)

    def ask(self, *command, service="gateway"):
        return json.loads(self.inside(service, "fedledger", *command, "--home", "home", "--json"))

    def containers(self):
        found = json.loads(self.run("docker", "inspect", *self.compose("ps", "--all", "--quiet").split()))
        return {each["Config"]["Labels"]["com.docker.compose.service"]: each for each in found}

    def reached(self, service, targets):
        return json.loads(self.inside(service, "python", "-c", PROBE, json.dumps(targets)))

    def until(self, wanted):
        deadline = time.monotonic() + PATIENCE_S
        while not wanted(status := self.ask("status")):
            assert time.monotonic() < deadline and status["phase"] != "ended", status
            time.sleep(3)
        return status

    def advance(self, rounds=3):
        goal = self.ask("status")["finalized"] + rounds
        return self.until(lambda status: status["finalized"] >= goal and status["leader"])

    def check_the_end(self):
        """Peers have left, every round was finalized once with all six first peers in, and the audit passes."""
        count = self.until(lambda status: status["phase"] == "ended")["finalized"]
        assert self.run("docker", "wait", *self.compose("ps", "--all", "--quiet", *PEERS).split()).split() == ["0"] * 6
        rounds = self.ask("ledger", "rounds")
        assert [each["round"] for each in rounds] == list(range(1, count + 1))
        assert min(each["updates"] for each in rounds) == len(PEERS)
        assert self.ask("audit")["rounds"] == count
        assert {name: each["RestartCount"] for name, each in self.containers().items() if each["RestartCount"]} == {}
        return rounds


@contextmanager
def started(folder, **settings):
    project = Project(folder, settings)
    try:
        project.compose("up", "--detach", "--wait")
        yield project
    finally:
        print(project.attempt("docker", "compose", "logs", "--tail", "15").stdout)  # Shown if a test has failed.
        project.compose("down", "--volumes", "--remove-orphans")


def test_with_no_settings_it_trains_to_the_end(tmp_path):
    with started(tmp_path) as project:
        rounds = project.check_the_end()
        assert len(rounds) == 100
        assert rounds[-1]["accuracy"] > 0.75
        assert sorted(peer["name"] for peer in project.ask("ledger", "peers") if peer["earned"] > 0) == PEERS


@pytest.fixture(scope="class")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    (folder / "my plan.toml").write_text(PLAN)
    x, y = load_digits(return_X_y=True)
    for index, name in enumerate([*PEERS, "clinic"]):
        (folder / "data" / name).mkdir(mode=0o700, parents=True)
        if name in OWN_RECORDS:
            rows = slice(250 * index, 250 * index + OWN_RECORDS[name])
            np.savez(folder / "data" / name / f"{name}.npz", x=x[rows], y=y[rows])
    # Private folders, and a user whom the image does not know.
    user = os.getuid() or 4321
    for path in (folder / "data").rglob("*"):
        os.chown(path, user, -1)
    with started(folder, FEDLEDGER_PLAN="my plan.toml", FEDLEDGER_DATA="data", FEDLEDGER_USER=user) as project:
        project.advance(1)
        yield project


class TestWithOwnPlanAndData:
    """One federation, from its start to its close, in this order."""

    def test_twelve_healthy_services_share_one_image_and_none_is_root(self, project):
        containers = project.containers()
        assert sorted(containers) == sorted(SERVICES)
        assert len({each["Image"] for each in containers.values()}) == 1
        for name, each in containers.items():
            assert each["State"]["Health"]["Status"] == "healthy", name
            assert project.inside(name, "id", "-u").strip() != "0", name
        assert project.run("docker", "run", "--rm", "--network=none", IMAGE, "id", "-u").strip() == "1000"

    def test_the_image_holds_the_programs_but_no_node_js_and_no_state(self, project):
        script = (
            "command -v anvil ipfs | wc -l; find /opt /usr -name node ! -type d; find /state /swarm /invite* -type f"
        )
        assert project.run("docker", "run", "--rm", "--network=none", IMAGE, "bash", "-c", script).split() == ["2"]

    def test_each_has_its_own_volume_and_shares_only_with_the_gateway(self, project):
        users = {}
        for name, each in project.containers().items():
            volumes = {mount["Destination"]: mount["Name"] for mount in each["Mounts"] if mount["Type"] == "volume"}
            assert "/state" in volumes
            for place, volume in volumes.items():
                users.setdefault(volume, {})[name] = place
        for places in users.values():
            assert len(places) == 1 if "/state" in places.values() else len(places) == 2 and "gateway" in places

    def test_only_the_gateway_is_published_and_on_loopback(self, project):
        published = [
            (name, binding["HostIp"], int(binding["HostPort"]))
            for name, each in project.containers().items()
            for bindings in each["NetworkSettings"]["Ports"].values()
            for binding in bindings or ()
        ]
        assert published == [("gateway", "127.0.0.1", project.port)]
        pem = project.inside("gateway", "cat", "home/certificate.pem")
        with (
            socket.create_connection(("127.0.0.1", project.port), timeout=30) as plain,
            ssl.create_default_context(cadata=pem).wrap_socket(plain, server_hostname="localhost") as secure,
        ):
            assert secure.version() == "TLSv1.3"

    def test_a_peer_reaches_only_the_gateway(self, project):
        containers = project.containers()

        def places(service, port):
            return [[net["IPAddress"], port] for net in containers[service]["NetworkSettings"]["Networks"].values()]

        owners = places("chain", 8545) + places("ipfs", 5001)
        raft = [place for name in AGGREGATORS for place in places(name, 7000)]
        swarm = places("ipfs", 4001) + [place for name in AGGREGATORS for place in places(name, 7001)]
        assert project.reached("peer-1", [["gateway", 8443], *owners, *raft, *swarm]) == [["gateway", 8443]]
        assert project.reached("aggregator-1", owners + raft) == raft
        assert {port for _, port in project.reached("gateway", owners)} == {8545, 5001}

    def test_the_ledger_shows_the_users_plan_and_data(self, project):
        peers = {peer["name"]: peer for peer in project.ask("ledger", "peers")}
        assert sorted(peers) == PEERS
        assert [peers[name]["records"] for name in PEERS[:2]] == [OWN_RECORDS[name] for name in PEERS[:2]]
        assert {peers[name]["records"] for name in PEERS[2:]} <= {199, 200}  # A sixth of the public digits.
        table = project.inside("peer-4", "fedledger", "ledger", "peers", "--home", "home")
        assert all(name in table for name in PEERS)

    def test_a_peer_sees_only_its_own_data(self, project):
        assert project.inside("peer-1", "find", "/data", "-mindepth", "1").split() == ["/data/peer-1.npz"]
        assert project.inside("peer-3", "find", "/data", "-mindepth", "1").split() == []
        binds = {
            name: [Path(mount["Source"]).name for mount in each["Mounts"] if mount["Type"] == "bind"]
            for name, each in project.containers().items()
        }
        assert binds == {name: [name] if name in PEERS else [] for name in SERVICES} | {"gateway": ["my plan.toml"]}

    def test_a_peer_does_not_fall_back_to_public_data(self, project):
        done = project.attempt("docker", "compose", "run", "--rm", "--no-deps", "-T", "peer-1", FEDLEDGER_DATA="")
        assert done.returncode == 2
        assert "peer-1 joined with its own .npz file" in done.stderr

    def test_rounds_go_on_when_the_leader_is_killed(self, project):
        first = project.advance(1)["leader"]
        project.compose("kill", first)
        project.advance()
        second = project.until(lambda status: status["leader"] not in (None, first))["leader"]
        assert not project.containers()[first]["State"]["Running"]

        # With the next leader gone too, a quorum needs the first one back.
        project.compose("start", first)
        project.compose("kill", second)
        project.advance()
        project.until(lambda status: status["leader"] not in (None, second))
        project.compose("start", second)

    def test_one_command_adds_a_peer(self, project):
        project.run("docker/add-peer", "clinic")
        project.compose("up", "--detach", "--wait", "--no-recreate")
        project.until(lambda status: project.ask("ledger", "round", str(status["finalized"]))["updates"] == 7)
        assert project.ask("ledger", "peer", "clinic")["records"] == OWN_RECORDS["clinic"]
        assert project.inside("clinic", "ls", "/data").split() == ["clinic.npz"]
        for name in ("clinic", "peer-1", "aggregator-4", "No good"):
            assert project.attempt("docker/add-peer", name).returncode == 2

    def test_down_and_up_resume(self, project):
        rounds, peers = project.ask("ledger", "rounds"), project.ask("ledger", "peers")
        project.compose("down")
        assert project.compose("ps", "--all", "--quiet").split() == []
        project.compose("up", "--detach", "--wait")
        project.advance()
        assert project.ask("ledger", "rounds")[: len(rounds)] == rounds
        for before, after in zip(peers, project.ask("ledger", "peers"), strict=True):
            assert after["address"] == before["address"]
            assert after["earned_wei"] >= before["earned_wei"]
            assert after["epsilon"] > before["epsilon"]

    def test_it_closes_with_every_round_finalized_once(self, project):
        project.ask("close")
        assert project.check_the_end()[-1]["updates"] == 7

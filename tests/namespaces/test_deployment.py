"""docs/deployment.md, with a network namespace and a firewall for each host: `make test-namespaces`.

The commands and the ports are read from the page. The hosts share a bridge that has a namespace of its own, so the
machine's network is never touched. Each host sees only its own folder. It needs root, iproute2 and nftables.
"""

import csv
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedledger.network import programs

AGGREGATORS = ["agg-1", "agg-2", "agg-3"]
PEERS = [f"clinic-{number}" for number in range(1, 6)]
ADDRESSES = {host: f"10.77.0.{n}" for n, host in enumerate(["owner", *AGGREGATORS, *PEERS], 1)}
DOMAINS = {host: f"{host.replace('agg-', 'a')}.example" for host in ADDRESSES}
OWN_RECORDS = 311
PATIENCE_S = 600

# Enough rounds for the run to outlast the cuts, and a deadline that a busy machine's peers still meet.
ROUNDS, DEADLINE_S = 100, 30
PLAN = f"""
training = {{ rounds = {ROUNDS}, steps = 1 }}
round = {{ deadline_s = {DEADLINE_S} }}
"""
FIREWALL = """
table inet firewall {{
    chain inbound {{
        type filter hook input priority 0; policy drop
        iif lo accept
        ct state established,related accept
        {}
    }}
    chain outbound {{
        type filter hook output priority 0; policy drop
        oif lo accept
        ct state established,related accept
        {}
    }}
}}
"""
PROBE = """
import json, socket, sys
def reaches(host, port):
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex((host, port)) == 0
print(json.dumps([reaches(*target) for target in json.loads(sys.argv[1])]))
"""


class Page:
    """The page's ports, and its commands up to the end of the numbered steps."""

    def __init__(self):
        self.text = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text()
        steps = "".join(re.findall(r"^## \d\..*?(?=^## |\Z)", self.text, re.M | re.S))
        self.lines = "".join(re.findall(r"^```sh\n(.*?)^```", steps, re.M | re.S)).splitlines()
        self.unused = set(self.lines)
        [self.plan] = re.findall(r"^```toml\n(.*?)^```", steps, re.M | re.S)

    def ports(self, role):
        [row] = re.findall(rf"^\| {role} \|.*", self.text, re.M)
        return [int(port) for port in re.findall(r"\b\d{4,5}\b", row)]

    def command(self, start, member="owner"):
        """The one line that starts so, with `member` in place of the page's example of its role."""
        [line] = [line for line in self.lines if line.startswith(f"fedledger {start}")]
        self.unused.discard(line)
        if member in AGGREGATORS:
            return line.replace("agg-1", member).replace("a1.example", DOMAINS[member])
        return line.replace("clinic-1", member) if member in PEERS else line

    def money(self, name, member):
        assert re.search(rf"^\| `{name}\b", self.text, re.M), f"the page's table has no {name}"
        return f"fedledger {name} --home {member}"


def system(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


class Network:
    """Hosts on one bridge, each with a folder of its own. `cleanup` undoes all that is made."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup, self.nodes = folder / "all", cleanup, {}
        self.folder.mkdir()
        (folder / "own").mkdir()
        self.prefix = f"fedledger-{secrets.token_hex(4)}"
        names = "".join(f"{ADDRESSES[host]} {DOMAINS[host]}\n" for host in ADDRESSES)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        self.add("switch")
        self.ip("switch", "link add bridge0 up type bridge")
        for host, address in ADDRESSES.items():
            (self.folder / host).mkdir()
            self.add(host)
            self.ip("switch", f"link add {host} up type veth peer name eth0 netns {self.namespace(host)}")
            self.ip(host, f"address add {address}/24 dev eth0")
            self.ip(host, "link set eth0 up")
            self.ip(host, "link set lo up")
            self.heal(host)

    def namespace(self, host):
        return f"{self.prefix}-{host}"

    def add(self, host):
        system("ip", "netns", "add", self.namespace(host))
        self.cleanup.callback(self.remove, host)

    def remove(self, host):
        while pids := self.processes(host):
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.1)
        if host in self.nodes:
            self.nodes[host].wait()
            print(f"--- {host} ---", *self.log(host).read_text().splitlines()[-40:], sep="\n")
        system("ip", "netns", "delete", self.namespace(host))

    def processes(self, host):
        return [int(pid) for pid in system("ip", "netns", "pids", self.namespace(host)).split()]

    def ip(self, host, command):
        system("ip", "-netns", self.namespace(host), *command.split())

    def allow(self, flows):
        """Drops every packet, at both ends, but those of connections (from, to, port)."""
        for host in ADDRESSES:
            inbound = [f"ip saddr {ADDRESSES[a]} tcp dport {port} accept" for a, b, port in flows if b == host]
            outbound = [f"ip daddr {ADDRESSES[b]} tcp dport {port} accept" for a, b, port in flows if a == host]
            rules = FIREWALL.format("\n".join(inbound), "\n".join(outbound))
            system("ip", "netns", "exec", self.namespace(host), "nft", "-f", "-", stdin=rules)

    def cut(self, host):
        """The host's link stays up, and its packets vanish."""
        self.ip("switch", f"link set {host} nomaster")

    def heal(self, host):
        self.ip("switch", f"link set {host} master bridge0")

    def on(self, host, line, *arguments):
        # `ip netns exec` makes a mount namespace too, so only this command sees these mounts.
        mounts = "mount --bind hosts /etc/hosts && mount --bind all/$0 own && mount -t tmpfs none all"
        script = f'{mounts} && cd own && exec {line} "$@"'
        return [
            *("env", f"--chdir={self.folder.parent}", f"XDG_DATA_HOME={self.folder.parent / 'own' / 'data'}"),
            f"PATH={Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            *("ip", "netns", "exec", self.namespace(host), "sh", "-c", script, host, *arguments),
        ]

    def run(self, host, line, *arguments):
        return system(*self.on(host, line, *arguments))

    def ask(self, host, line):
        return json.loads(self.run(host, line, "--json"))

    def reaches(self, host, *targets):
        targets = [(ADDRESSES[target], port) for target, port in targets]
        return json.loads(self.run(host, "python", "-c", PROBE, json.dumps(targets)))

    def log(self, host):
        return self.folder / f"{host}.log"

    def start(self, host, line):
        with self.log(host).open("w") as log:
            self.nodes[host] = subprocess.Popen(self.on(host, line), stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def until(self, what, look, test=bool):
        """What `look` gives once it passes `test`. Nothing restarts a node, so none may fail meanwhile."""
        end = time.monotonic() + PATIENCE_S
        while not test(seen := look()):
            assert not (failed := [host for host, node in self.nodes.items() if node.poll()]), f"{failed} failed"
            assert time.monotonic() < end, f"timed out waiting for {what}: {seen}"
            time.sleep(0.5)
        print(time.strftime("%X"), what, seen)
        return seen


@pytest.fixture
def network(tmp_path):
    if os.geteuid() != 0:
        pytest.fail("network namespaces need root", pytrace=False)
    if missing := [program for program in ("ip", "nft") if not shutil.which(program)]:
        pytest.fail(f"{' and '.join(missing)} not found: install iproute2 and nftables", pytrace=False)
    # The hosts reach nothing outside, so these must be in the cache first.
    programs.anvil()
    programs.kubo()
    with ExitStack() as cleanup:
        cleanup.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield Network(tmp_path, cleanup)


def write_table(path, count, seed, labelled=True):
    """Generated patients. Returns their diagnoses."""
    rng = np.random.default_rng(seed)
    age, dose, smoker = rng.normal(50, 10, count), rng.normal(5, 1, count), rng.choice(["no", "yes"], count)
    risk = (age - 50) / 10 - (dose - 5) + (smoker == "yes") - 0.5 + rng.normal(0, 0.2, count)
    columns = {"age": age.round(), "dose": dose.round(2), "smoker": smoker}
    diagnoses = np.where(risk > 0, "ill", "well")
    columns |= {"diagnosis": diagnoses} if labelled else {}
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return diagnoses


def deploy(network, page):
    gateway, swarm = page.ports("owner")
    raft, ipfs = page.ports("aggregator")
    network.allow(
        [(member, "owner", gateway) for member in AGGREGATORS + PEERS]
        + [(member, "owner", swarm) for member in AGGREGATORS]
        + [(a, b, port) for a in AGGREGATORS for b in AGGREGATORS if a != b for port in (raft, ipfs)]
    )
    (network.folder / "owner" / "federation.toml").write_text(PLAN + page.plan)
    write_table(network.folder / "owner" / "validation.csv", 400, seed=0)
    for number, peer in enumerate(PEERS):
        write_table(network.folder / peer / "records.csv", OWN_RECORDS + 10 * number, seed=1 + number)
    for host in ADDRESSES:
        seen = network.run(host, "find", str(network.folder.parent), "-name", "*.csv").split()
        own = ["validation.csv"] if host == "owner" else ["records.csv"] * (host in PEERS)
        assert seen == [str(network.folder.parent / "own" / name) for name in own]

    network.run("owner", page.command("create"))
    network.start("owner", page.command("node --home owner"))
    network.until("the gateway", lambda: network.reaches("clinic-1", ("owner", gateway)), all)

    def enrol(member):
        example = "agg-1" if member in AGGREGATORS else "clinic-1"
        network.run("owner", page.command(f"invite {example}", member))
        shutil.move(network.folder / "owner" / f"{member}.invite", network.folder / member)
        network.run(member, page.command(f"join {example}", member))
        network.start(member, page.command(f"node --home {example}", member))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(enrol, AGGREGATORS + PEERS))

    network.until(
        "stakes and a leader",
        lambda: network.ask("owner", page.command("status")),
        lambda now: now["leader"] and f"{len(PEERS)} of {len(PEERS)}" in now["summary"],
    )
    # What an aggregator reaches, a peer does not.
    private = [("owner", swarm), ("agg-1", raft), ("agg-1", ipfs)]
    assert all(network.reaches("agg-2", *private))
    assert not any(network.reaches("clinic-1", *private))
    network.run("owner", page.command("start"))


def test_a_run_finishes_through_a_partition(network):
    page = Page()
    deploy(network, page)

    def status():
        return network.ask("owner", page.command("status"))

    def two_more_rounds(what, cut=()):
        # One round may have been signed before the network changed. The second was not.
        goal = status()["finalized"] + 2
        assert goal < ROUNDS, "the run was over too soon"
        return network.until(what, status, lambda now: now["finalized"] >= goal and now["leader"] not in (None, *cut))

    first = two_more_rounds("rounds with everyone")["leader"]
    network.cut(first)
    second = two_more_rounds("rounds without the leader", [first])["leader"]

    network.cut(second)
    network.cut("clinic-1")
    # The last aggregator may still hand in a result that two had signed, but cannot finish any round after it.
    signed = status()["finalized"] + 1
    time.sleep(DEADLINE_S / 2)
    stuck = status()["finalized"]
    time.sleep(DEADLINE_S * 1.5)
    alone = status()
    assert alone["finalized"] == stuck <= signed < ROUNDS
    assert {member["name"] for member in alone["members"] if not member["up"]} == {first, second, "clinic-1"}

    network.heal(first)
    network.heal(second)
    without_peer = two_more_rounds("rounds without a peer")["finalized"]
    network.heal("clinic-1")
    network.until("the end", status, lambda now: now["finalized"] == ROUNDS)
    assert [network.nodes[peer].wait(PATIENCE_S) for peer in PEERS] == [0] * len(PEERS)
    assert all(network.nodes[host].poll() is None for host in ["owner", *AGGREGATORS])

    updates = [each["updates"] for each in network.ask("owner", "fedledger ledger rounds --home owner")]
    assert (updates[0], updates[without_peer - 1], updates[-1]) == (5, 4, 5)
    assert f"in {ROUNDS} rounds and {sum(updates)} updates" in network.run(first, page.command("audit", first))

    peers = {peer["name"]: peer for peer in network.ask("clinic-1", page.command("ledger peers", "clinic-1"))}
    assert [(peers[name]["status"], peers[name]["slashed_wei"]) for name in PEERS] == [("active", 0)] * len(PEERS)
    assert peers["clinic-1"]["records"] == OWN_RECORDS
    assert peers["clinic-1"]["earned_wei"] > 0

    network.run("clinic-2", page.command("export", "clinic-2"))
    assert all(weights.any() for weights in load_file(network.folder / "clinic-2" / "model.safetensors").values())
    truth = write_table(network.folder / "clinic-2" / "new.csv", 200, seed=9, labelled=False)
    network.cut("clinic-2")
    predicted = [row["prediction"] for row in network.ask("clinic-2", page.command("predict", "clinic-2"))]
    assert (truth == predicted).mean() > 0.85

    print(network.run("clinic-1", page.money("withdraw", "clinic-1")))
    statement = network.run("clinic-1", page.money("statement", "clinic-1"), "--csv")
    print(statement)

    def total(kind):
        return sum(int(row["amount_wei"]) for row in csv.DictReader(statement.splitlines()) if row["kind"] == kind)

    assert total("earned") == total("withdrew pay") == peers["clinic-1"]["earned_wei"]
    assert total("staked") == total("withdrew stake") == 10**18
    assert not page.unused, "the page has steps that this test does not take"

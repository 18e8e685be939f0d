"""Members who are cut off from each other, or left alone."""

import time
from dataclasses import replace

import pytest

from fedledger import FedledgerError
from fedledger.hosts import actions
from fedledger.hosts.member import Identity, Member, Seen
from fedledger.hosts.messages import Welcome
from fedledger.learning.agreement import Mismatch
from fedledger.node.federation import Federation
from fedledger.node.settler import Settler
from fedledger.storage.local import new_swarm_key
from fedledger.storage.sealing import new_key
from support.kubo import running, swarm_of
from support.world import World


def member(w, key, role):
    (home := w.home.path / key).mkdir(exist_ok=True)
    where = {"gateway": "https://127.0.0.1:1", "token": "", "age_key": new_key()}
    identity = Identity(name=role, role=role, plan=w.plan.published, key=key, **where)
    (home / "member.json").write_bytes(identity.encode())
    (home / "welcome.json").write_bytes(Welcome(contract=w.contract.address, confirmations=0).encode())
    return Member(home, rpc=w.endpoints.rpc)


def test_a_file_that_a_peer_serves_to_one_replica_only_is_counted(stack, tmp_path):
    key = new_swarm_key()
    for name in "ab":
        (tmp_path / name).mkdir()
    with running(tmp_path / "a", swarm_of(key)) as holder, running(tmp_path / "b", swarm_of(key)) as leader:
        w = World(replace(stack, ipfs=holder.url), tmp_path)
        assert leader.connect(holder)
        elsewhere = Federation(w.contract, leader.blobs, w.history)
        leading, holding = Settler(elsewhere, w.keys.reader), w.settler()
        update = w.update(0)
        w.submit(0, holder.ipfs("add", "--only-hash", "--cid-version=1", "-Q", data=update))
        w.submit_rest()
        for peer in w.peers[1:]:
            leading.examine(w.current, peer.address)
        elsewhere.fetch_s, patient_s = 0.2, elsewhere.fetch_s
        without = leading.propose(w.current)

        holder.blobs.add(update)
        with pytest.raises(Mismatch, match="is called missing, and is usable"):
            holding.verify(w.current, without)
        whole, elsewhere.fetch_s = holding.propose(w.current), patient_s
        assert [line.verdict for line in leading.verify(w.current, whole).lines] == ["usable"] * 4
        w.finalize(whole)
        assert w.audit().ok and not w.audit().notes


def test_members_recover_their_money_without_the_gateway_once_the_replicas_have_vanished(world):
    w = world("local.peers=2", "round.deadline_s=4", "pay.timeout_s=1")

    owner, peers = member(w, w.keys.owner, "owner"), [member(w, key, "peer") for key in w.keys.peers]
    w.finish_round()
    w.submit_rest()
    time.sleep(6)
    assert "has ended" in actions.close(peers[0])
    assert all("withdrew pay" in (said := actions.withdraw(peer)) and "stake of 1 " in said for peer in peers)
    assert "withdrew pay" in actions.withdraw(owner) and w.contract.snapshot()[1] == 0
    with pytest.raises(FedledgerError, match="no unclaimed pay"):
        actions.withdraw(owner)


def test_a_node_that_is_a_round_behind_a_command_in_its_folder_raises_no_alarm(world):
    w = world()
    node, command = (member(w, w.keys.peers[0], "peer") for _ in range(2))
    w.finish_round()
    behind = node.history(w.contract)
    w.finish_round()
    assert len(command.history(w.contract).finalized) == 2
    node.remember(behind)
    assert node.load("seen.json", Seen).round == 2

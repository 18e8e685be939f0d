"""A history that is read in part, in pages, or forgotten, against the whole one."""

import random

import pytest

from fedledger.common.cid import cid_of
from fedledger.ledger import logs, outline
from fedledger.ledger.contract import Contract
from fedledger.ledger.outline import Outline
from fedledger.ledger.results import Result
from fedledger.ledger.rpc import Reorganised
from fedledger.node.queries import Ledger
from fedledger.node.status import status
from support.chains import proxy
from support.world import World

ROUNDS = 12


@pytest.fixture(scope="module")
def w(stack, tmp_path_factory):
    """Peer 1 always submits, 2 sits out from round 4, 3 leaves in round 3, 4 is suspended in round 6, 5 only sits out,
    and 6 comes and goes. The last round is open, with two answers in."""
    w = World(stack, tmp_path_factory.mktemp("outline"), "local.peers=6", "training.rounds=20", "round.min_peers=1")
    draw = random.Random(0)
    for number in range(1, ROUNDS + 2):
        for index, peer in enumerate(w.peers):
            if w.history.members[peer.address].status != "active" or (number > ROUNDS and index > 1):
                continue
            if (index, number) == (2, 3):
                w.contract.send(peer, "leave")
            elif index == 4 or (index == 1 and 3 < number <= ROUNDS) or (index == 5 and draw.random() < 0.6):
                w.contract.sit_out(peer, number)
            else:
                w.contract.submit(peer, number, cid_of(draw.randbytes(4)), number + index / 10)
        if number <= ROUNDS:
            scores = tuple(
                (peer, draw.randint(-(10**7), 10**8)) for peer in sorted(w.current.submissions, key=str.lower)
            )
            penalties, file = ((w.peers[3].address, True),) * (number == 6), cid_of(bytes(number))
            w.finalize(Result(round=number, model=file, report=file, scores=scores, penalties=penalties))
    return w


QUESTIONS = [
    Ledger.peers,
    Ledger.rounds,
    *(lambda ledger, n=n: ledger.peer(f"peer-{n}") for n in range(1, 7)),
    *(lambda ledger, n=n: ledger.round(n) for n in range(1, ROUNDS + 1)),
]


def test_each_answer_is_the_whole_historys_whatever_was_asked_before(w, monkeypatch):
    monkeypatch.setattr(outline, "PEERS", 2)
    whole, used = Ledger(w.contract, None, Outline(w.contract, w.contract.history())), Ledger(w.contract)
    for ask in random.Random(0).sample(QUESTIONS, len(QUESTIONS)):
        assert ask(Ledger(w.contract)) == ask(used) == ask(whole)
    assert [peer.epsilon for peer in whole.peers()[:5]] == pytest.approx([13, 13.1, 2.2, 6.3, 0])
    found = status(Outline(w.contract).standing(), [], None)
    assert found == status(w.history, [], None) and found.awaited == ["peer-5", "peer-6"]


def test_a_ledger_stays_as_it_stood_and_reads_few_submissions(w):
    ledger, before = Ledger(w.contract), Ledger(w.contract).peers()
    w.contract.send(w.owner, "reinstate", w.peers[2].address)
    assert ledger.peers() == before != Ledger(w.contract).peers()
    read = Outline(w.contract)
    read.fill_latest(ROUNDS + 1)
    assert read.history.members[w.peers[0].address].updates == 1


def test_a_chain_that_changes_under_a_ledger_is_an_error(w):
    forked = []

    def fork(request, forward):
        answer = forward(request)
        if forked and request["method"] == "eth_getBlockByNumber":
            answer["result"]["hash"] = "0x" + "11" * 32
        return answer

    with proxy(w.contract.rpc, fork) as rpc:
        ledger = Ledger(Contract(rpc, w.contract.address))
        forked.append(True)
        with pytest.raises(Reorganised, match="Ask again"):
            ledger.peers()


def test_small_pages_give_the_same_history(w, monkeypatch):
    whole = vars(w.contract.history())
    monkeypatch.setattr(logs, "PAGE", 4)
    assert vars(w.contract.history()) == whole


def test_forgetting_keeps_the_totals_the_models_and_the_latest_epsilons(w):
    whole, short = w.contract.history(), w.contract.history()
    short.forget(5)
    short.forget(ROUNDS)
    assert not any(each.submissions or each.scores or each.result.scores for each in short.finalized)
    assert short.members == whole.members and short.current == whole.current
    assert list(map(short.model, range(ROUNDS + 1))) == list(map(whole.model, range(ROUNDS + 1)))
    for number in range(ROUNDS + 1):
        assert whole.epsilons(number) == {p: e for each in whole.rounds[:number] for p, e in each.epsilons.items()}
    assert short.epsilons(ROUNDS) == whole.epsilons(ROUNDS)

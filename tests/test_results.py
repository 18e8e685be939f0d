"""What an experiment tells its reader, in the terminal, the report and JSON."""

import pytest

from fedledger.experiments.results import gather
from fedledger.experiments.sweep import load_sweep

PEER = {"name": "peer-1", "behaviour": "honest", "kind": "honest", "policy": "always", "status": "active", "records": 9}
MONEY = {"earned": 1.0, "slashed": 0.0, "profit": 1.0, "stake": 1.0, "updates": 1}
ENTRY = {"verdict": "usable", "poisoned": False, "weight": 1.0}


@pytest.fixture
def results(tmp_path):
    def results(text, stopped=(None, None), scores=(0.1,)):
        (tmp_path / "sweep.toml").write_text(f"[sweep]\nseeds = [0, 1]\n{text}")
        entries = [PEER | ENTRY | {"round": number, "score": score} for number, score in enumerate(scores, 1)]
        entries = [{key: value for key, value in entry.items() if key != "kind"} for entry in entries]
        shared = {"rounds": [], "peers": [PEER | MONEY], "peer_rounds": entries}
        played = [shared | {"runs": [{"paid": 1.0, "test_accuracy": 0.5, "stopped": why}]} for why in stopped]
        return gather(load_sweep(tmp_path / "sweep.toml"), tmp_path, [{}, {}], played, [{}, {}])

    return results


def test_a_question_without_data_is_not_answered_by_another_measure(results, tmp_path):
    found = results('answer = "deviation_gain"')
    found.save()
    assert found.overview()["answer"] == {}
    for text in str(found), found.overview()["warnings"][0], (tmp_path / "report.html").read_text():
        assert "No run gives deviation_gain. It needs one further peer, and a cell" in text


def test_results_print_as_their_answer(results):
    found = results('question = "Who?\\u001b"\nanswer = "accuracy"')
    assert found.warnings == []
    assert repr(found).startswith("Who?\\x1b\n\nTest accuracy\n  50.0% (in every seed)\n\nMeans over the seeds")


def test_a_federation_that_ended_early_is_told_of(results):
    assert "In 1 of 2 runs, the federation ended early" in str(results("", stopped=("too few peers", None)))


@pytest.mark.parametrize(
    ("pool", "scores", "short"), [(1, [0.1], False), (1, [0.2, -0.2], True), (1, [-0.2, 0.2], False), (0, [1], False)]
)
def test_the_pool_owes_the_high_of_each_running_score(results, pool, scores, short):
    assert ("pool ran out" in str(results(f"[pay]\npool = {pool}", scores=scores))) == short

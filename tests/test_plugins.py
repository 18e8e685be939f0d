"""A user's own classes: the documented ones run, and faulty ones are named."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fedledger import BadInput
from fedledger.learning import vetting
from support.toy import Toy

PAGE = Path(__file__).parents[1] / "docs" / "plugins.md"
KEYS = {"weigh": "aggregation.scorer", "combine": "aggregation.rule", "book": "pay.payout", "favour": "pay.payout"}
FAULTY = """
from math import inf, nan
from fedledger.learning.payouts import Progress
from fedledger.plugins import *

class Mine(Scorer, Progress, Rule):
    def {method}(self, inputs, *rest):
        return {result}
"""


def fedledger(*words):
    done = subprocess.run(
        [Path(sys.executable).with_name("fedledger"), *words, "--json"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_examples_on_the_page_run_as_one_federation(tmp_path):
    files = re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(files) == PAGE.read_text().count("```") / 2 == 5
    for name, text in files:
        (tmp_path / name).write_text(text)
    home = "--home", tmp_path / "home"
    result = fedledger("run", tmp_path / "plan.toml", "--set=training.rounds=2", "--set=privacy.mode=off", *home)
    assert result["accuracy"] > 0.7 and result["peers"][-1]["behaviour"] == "lazy.py:Lazy"
    assert sum(peer["earned"] for peer in result["peers"]) == pytest.approx(2)
    entries = fedledger("ledger", "round", "1", *home)["peers"]
    assert [entry["weight"] for entry in entries] == [0.2] * 5
    assert all("The scorer found for" in entry["reason"] and "own payout" in entry["reason"] for entry in entries)


@pytest.mark.parametrize(
    ("method", "result", "cause"),
    [
        ("weigh", "[1.0]", "each of the 2 updates its evidence, and gave 1"),
        ("weigh", "[1.0, nan]", "the evidence nan"),
        ("weigh", "None", "a plain number for each evidence"),
        ("weigh", "[10**400, 1]", "a plain number for each evidence"),
        ("weigh", "[update.change for update in inputs.updates]", "a plain number for each evidence"),
        ("favour", "[0, 0]", "favours no update"),
        ("favour", "[1, -1]", "the favour -1"),
        ("combine", "inputs.updates[0].change", "should give a Step.*not Tensor"),
        ("combine", "Step(inputs.base, [1, 1])", "add up to 2"),
        ("combine", "Step(inputs.base.weights, [1, 0])", "inputs.base.moved"),
        ("combine", "Step(inputs.base.moved(inputs.updates[0].change / 0), [1, 0])", "33 finite float32"),
        ("combine", "Step(inputs.base.moved(inputs.updates[0].change.double()), [1, 0])", "33 finite float32"),
        ("book", "[1, 1]", "should give a Booking"),
        ("book", "Booking([1, 1, 1])", "each of the 2 updates its score"),
        ("book", "Booking([1, inf])", "the score inf"),
        ("book", "Booking([1, -1e9])", r"from -9e\+08 to 9e\+08"),
        ("book", "Booking([1, 1], [True])", "its suspension"),
        ("book", "Booking([1, 1], notes={'a': nan})", "the note nan"),
        ("book", "Booking([1, 1], notes={1: 1})", "from text to numbers"),
    ],
)
def test_a_result_that_cannot_be_booked_names_its_class(tmp_path, method, result, cause):
    (tmp_path / "mine.py").write_text(FAULTY.format(method=method, result=result))
    toy = Toy(f"{KEYS[method]}=mine.py:Mine", path=tmp_path / "plan.toml")
    with pytest.raises(BadInput, match=f"mine.py:Mine .*{cause}"):
        toy.advance(toy.updates(2))


@pytest.mark.parametrize("key", sorted(set(KEYS.values())))
@pytest.mark.parametrize("text", ["Mine = 3", "def Mine(inputs): ...", "class Mine(Scorer, Payout, Rule): ..."])
def test_a_class_of_the_wrong_kind_is_refused_before_any_round(tmp_path, key, text):
    (tmp_path / "mine.py").write_text(f"from fedledger.plugins import *\n{text}")
    with pytest.raises(BadInput, match=r"mine\.py:Mine should be a subclass of fedledger\.plugins"):
        vetting.parts(Toy(f"{key}=mine.py:Mine", path=tmp_path / "plan.toml").plan)

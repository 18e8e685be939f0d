"""Reading an experiment's file."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger import BadInput
from fedledger.experiments.sweep import load_sweep

ROOT = Path(__file__).parents[1]
SHIPPED = [*ROOT.glob("examples/experiments/*.toml"), *ROOT.glob("benchmarks/incentives/*.toml")]
FILE = """
[sweep]
seeds = [4, 5]
"aggregation.scorer" = ["equal", "evidence"]
local.behaviours = [{}, { noise = 2, scaled = { strength = 3 } }]
[sweep.cases]
private = { privacy.epsilon = 2, "training.rounds" = 3 }
plain = { privacy = { mode = "off" } }
[training]
lr = 0.5
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(text, *overrides):
        (path := tmp_path_factory.getbasetemp() / "sweep.toml").write_text(text)
        return load_sweep(path, overrides)

    return load


def test_every_combination_is_a_cell_with_a_run_for_each_seed(load):
    runs = load(FILE).runs
    assert len({json.dumps(run.where) for run in runs}) == len(runs) == 16
    assert runs[3].where == {
        "cell": 2,
        "case": "private",
        "aggregation.scorer": "equal",
        "local.behaviours": "noise=2 scaled(strength=3)",
        "seed": 5,
    }
    plan = runs[3].plan
    assert (plan.privacy.epsilon, plan.training.rounds, plan.training.lr, plan.local.seed) == (2, 3, 0.5, 5)
    assert plan.local.cast[-3:] == ["noise", "noise", "scaled"]
    assert (runs[8].plan.privacy.mode, runs[8].plan.training.rounds, runs[8].plan.local.behaviours) == ("off", 10, {})


def test_an_override_holds_in_every_cell(load):
    sweep = load(FILE, "aggregation.scorer=size", "training.rounds=7", "sweep.seeds=[9]", 'sweep.only=["private"]')
    assert sweep.keys == ["case", "local.behaviours"]
    assert [(r.plan.aggregation.scorer, r.plan.training.rounds, r.plan.local.seed) for r in sweep.runs] == [
        ("size", 7, 9)
    ] * 2
    assert {run.plan.aggregation.scorer for run in load(FILE, 'sweep.aggregation.scorer=["gtg"]').runs} == {"gtg"}


@pytest.mark.parametrize("name", ["scaled", "mine.py:Mine"])
@pytest.mark.parametrize(("given", "count"), [("", 1), ('"{}" = 2', 2), ('"{}".count = 3', 3)])
def test_one_key_of_a_behaviour_is_swept_and_its_count_kept(load, tmp_path_factory, name, given, count):
    (tmp_path_factory.getbasetemp() / "mine.py").touch()
    sweep = load(f'[sweep]\n"local.behaviours.{name}.strength" = [2, 4]\n[local.behaviours]\n{given.format(name)}')
    groups = [run.plan.local.behaviours[name] for run in sweep.runs]
    assert [(group.count, group.strength) for group in groups] == [(count, 2), (count, 4)]


def test_a_problem_of_the_plan_itself_is_blamed_on_no_cell(load):
    with pytest.raises(BadInput) as error:
        load('[sweep]\nprivacy.epsilon = [1, -1]\n[local]\nround_cost = "0.05"')
    assert ["First in" in line for line in sorted(str(error.value).splitlines())] == [False, True]


def test_a_plain_plan_is_one_run(load):
    assert [run.where for run in load("[local]\nseed = 3").runs] == [{"cell": 1, "seed": 3}]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("seed = [1]", 'Did you mean "seeds"?'),
        ('"privacy.epsilom" = [1]', 'Did you mean "privacy.epsilon"?'),
        ("epsilon = [1]", 'Did you mean "privacy.epsilon"?'),
        ("privacy.epsilon = 1", "should be a list"),
        ("privacy.epsilon = []", "should be a list"),
        ("privacy.epsilon = [1, 1.0]", "names a value twice"),
        ("privacy.epsilon = [1, -1]", "First in: privacy.epsilon = -1."),
        ('aggregation.rule = ["trust", "medain"]', 'Did you mean "median"?'),
        ("local.seed = [1]", "seeds = [0, 1, 2]"),
        ("seeds = [1, 1]", "names a value twice"),
        ("seeds = 3", "as in seeds = [0, 1, 2]"),
        ("[sweep.cases]\nseeds = [1]", "go above [sweep.cases]"),
        ("[sweeps]", 'Did you mean "sweep"?'),
        ('local.behaviours = ["noise"]', "as in [{ noise = 1 }"),
        ('[aggregation]\nrule = ["mean", "median"]', 'under [sweep], as "aggregation.rule" = [...]'),
        ('answer = "acuracy"', 'Did you mean "accuracy"?'),
        ('only = ["b"]\ncases.a = {}', 'has no case "b"'),
        ("cases.a.privacy.epsilom = 1", 'Did you mean "epsilon"? First in: case = "a".'),
        ("privacy.epsilon = [1]\ncases.a.privacy.epsilon = 2", "sets too"),
        ('"local.behaviours" = [{}]\n"local.behaviours.noise" = [1]', "varies both"),
        ('retrain = "shapley"\nlocal.peers = [11]', "at most 10 peers"),
        (f"seeds = {list(range(100))}\ntraining.steps = {list(range(1, 100))}", "the limit is 5,000"),
        ("training.rounds = [9000]\nlocal.peers = [900]", "the limit is 1,000,000"),
        (f'retrain = "shapley"\nlocal.peers = [10]\nseeds = {list(range(100))}', "102,400 coalitions"),
    ],
)
def test_a_bad_sweep_is_refused_with_its_cause(load, text, said):
    with pytest.raises(BadInput) as error:
        load(f"[sweep]\n{text}")
    assert said in str(error.value)


VALUES = st.recursive(
    st.sampled_from(["1", "2", "0.5", "nan", "true", '"off"', '""', "1979-05-27"]),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.tuples(st.sampled_from(["noise", "local", "a.b"]), inner).map(lambda pair: "{{ {} = {} }}".format(*pair))
    ),
    max_leaves=4,
)
KEYS = ["seeds", "cases", "cases.a", "only", "answer", "title", "local", "local.behaviours", '"local.peers.x"', '""']


@given(st.dictionaries(st.sampled_from([*KEYS, "training.rounds", "privacy.mode"]), VALUES, max_size=2))
def test_any_sweep_is_read_or_refused(load, table):
    try:
        sweep = load("[sweep]\n" + "\n".join(f"{key} = {value}" for key, value in table.items()))
    except BadInput as error:
        assert "sweep.toml: " in str(error)
    else:
        counts = (len({run.where[key] for run in sweep.runs}) for key in [*sweep.keys, "seed"])
        assert len(sweep.runs) == math.prod(counts)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_each_shipped_file_asks_a_question_over_several_seeds(path):
    settings = load_sweep(path).settings
    assert settings.question and settings.answer and len(settings.seeds) >= 3


def test_a_bad_file_is_refused_before_anything_heavy_is_loaded(tmp_path):
    (tmp_path / "bad.toml").write_text("[sweep]\nseed = [1]")
    script = (
        "import sys, atexit; from fedledger.cli.main import main\n"
        "atexit.register(lambda: print({'torch', 'pandas', 'web3', 'ray'} & set(sys.modules))); main()"
    )
    done = subprocess.run([sys.executable, "-c", script, "experiment", "bad.toml"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"set()\n")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.toml"]

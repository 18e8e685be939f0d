from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedledger import BadInput
from fedledger.plan import SECTIONS, WEI, LocalPlan
from fedledger.planfile import load_plan

CLEAN = '[task]\nname = "fashion-mnist"\n[privacy]\nepsilon = 2.5\n[local]\npeers = 3\n'
KEYS = [f"{name}.{key}" for name, section in SECTIONS.items() for key in section.model_fields]


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "plan.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_plan(tmp_path / "plan.toml", overrides)

    return load


def test_only_the_run_without_a_plan_has_cheats(load):
    assert load_plan().local.cast == ["honest"] * 4 + ["noise", "flip-labels"]
    assert load("").local.cast == ["honest"] * 4
    assert (load("").task.name, load("").privacy.mode, load("").privacy.epsilon) == ("digits", "record", 4)


def test_defaults_follow_the_task_and_the_privacy_mode(load):
    assert tuple(load(CLEAN).training.model_dump().values())[:4] == (20, 12, 512, 2.0)
    assert tuple(load(CLEAN, "privacy.mode=off").training.model_dump().values())[:4] == (20, 91, 64, 0.1)


def test_overrides_win_and_reach_into_tables(load):
    plan = load(CLEAN, "privacy.epsilon = 1", "local.split=dirichlet:0.5", "local.behaviours.noise=2")
    assert (plan.privacy.epsilon, plan.local.split, plan.local.cast[3:]) == (1, ["dirichlet:0.5"], ["noise", "noise"])


@pytest.mark.parametrize("name", ["scaled", "mine.py:Mine"])
def test_an_override_names_any_behaviour_and_keeps_its_count(load, tmp_path, name):
    (tmp_path / "mine.py").touch()
    group = load(CLEAN, f"local.behaviours.{name}=2", f"local.behaviours.{name}.strength=3").local.behaviours[name]
    assert (group.count, group.strength) == (2, 3)
    with pytest.raises(BadInput, match="should be a table"):
        load(CLEAN, f"local.behaviours={name}")


def test_money_is_exact_and_the_default_pool_covers_a_run(load):
    pay = load("[pay]\nreward_per_halving = 0.1\nstake = 0.3").pay
    assert (pay.pool_wei, pay.stake) == (7 * WEI // 10, Decimal("0.3"))


def test_the_local_section_is_not_published():
    assert "local" not in load_plan().published.model_dump()


@pytest.mark.parametrize("text", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.replace("2.5", '"2.5"')])
def test_files_as_people_save_them_give_the_same_plan(load, text):
    assert load(text) == load(CLEAN)


def test_every_problem_is_listed_with_its_key_and_fix(load):
    with pytest.raises(BadInput) as refusal:
        load(
            'rounds = 3\n[task]\nmodel = "cnn"\n[privacy]\nepsilom = 2\nlr = 1\n[training]\nbatch = 0\nsteps = true\n'
            '[aggregation]\nrule = "Trust"\n[payy]\n[local]\nbehaviours = { nois = 1 }\nsplit = "skew"'
        )
    problems = [line.partition(": ")[2] for line in str(refusal.value).splitlines()]
    assert problems == [
        'there is no section "rounds". That key belongs under [training]: training.rounds.',
        'there is no section "payy". Did you mean "pay"?',
        "[training] steps = true: it takes neither true nor false.",
        "[training] batch = 0: it should be greater than or equal to 1.",
        '[privacy] has no key "epsilom". Did you mean "epsilon"?',
        '[privacy] has no key "lr". That key belongs under [training]: training.lr.',
        '[aggregation] rule = "Trust" is not known. Did you mean "trust"?',
        '[local] behaviours has no "nois". Did you mean "noise"?',
        '[local] split = "skew": it should be "iid", or "dirichlet:0.5" with any number from 0.001 up.',
        '[task] model = "cnn" does not fit digits. Use one of: linear, mlp.',
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("2.5", "2,5"), "line 4.*decimal point"),
        ("#" * 200_000, "at most 100,000 bytes"),
        ("a = " + "[" * 50_000, "not valid TOML"),
        ("[privacy]\nepsilon = nan", "epsilon.*finite"),
        ("[local]\npeers = 0", "0 peers"),
        ("[local]\npeers = 1000\nbehaviours.noise = 1", "1001 peers"),
        ("[round]\nmin_peers = 5", "more than the 4 peers"),
        ("[training]\nrounds = 1000\nsteps = 1000", "rounds times steps"),
        ("privacy = 4", r"write \[privacy\]"),
        ("training = { steps = 2, epochs = 1 }", "both steps and epochs"),
        ("task.name = 'table'", "(?s)needs the column to predict.*needs the owner's file"),
        ("task.label = 'sick'", "only for name"),
        ("task = { name = 'task.py:make', model = 'mlp' }", "Your task gives the model"),
        ("task.model = 'mpl'", 'Did you mean "mlp"'),
        ("task.name = 'absent.py:make'", r"cannot read .*absent\.py"),
        ("local = { peers = 3, data = ['a', 'b'] }", "data names 2 files"),
        ("task.name = 'a/x.py:make'\npay.payout = 'b/x.py:Pay'", "under one name"),
        ("[sweep]", "fedledger experiment"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_plan_names_its_cause(load, text, cause):
    with pytest.raises(BadInput, match=cause):
        load(text)


@given(st.sampled_from(KEYS) | st.text(), st.text() | st.from_regex(r"-?\d{1,30}(\.\d+)?(e-?\d{1,3})?|\[1\]|\{a=1\}"))
def test_any_override_gives_a_plan_that_can_be_stored_or_a_clear_refusal(key, value):
    try:
        plan = load_plan(None, [f"{key}={value}"])
    except BadInput as refusal:
        assert str(refusal)
    else:
        assert LocalPlan.model_validate_json(plan.model_dump_json()) == plan


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "examples").glob("*.toml")), ids=lambda p: p.name)
def test_the_examples_are_sound(path):
    assert load_plan(path).local.cast

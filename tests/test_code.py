"""A user's code is run by its hash, from the copy that was allowed."""

import hashlib

import pytest

from fedledger import BadInput
from fedledger.common import code
from fedledger.planfile import make_plan


@pytest.fixture(autouse=True)
def nothing_allowed(monkeypatch):
    monkeypatch.setattr(code, "_allowed", {})
    monkeypatch.setattr(code, "_foreign", {})


def allow(folder, **sources):
    for name, source in sources.items():
        (folder / f"{name}.py").write_bytes(source.encode() if isinstance(source, str) else source)
    return {"task.py": code.allow(folder / "task.py")}


@pytest.mark.parametrize(
    "source", ["a = 'é'\n".encode(), "\ufeffa = 'é'\r\n".encode(), b"# coding: latin-1\na = '\xe9'"]
)
def test_one_file_has_its_sha256_and_any_encoding_that_python_takes(tmp_path, source):
    hashes = allow(tmp_path, task=source)
    assert hashes["task.py"] == hashlib.sha256(source).hexdigest() and code.load("task.py:a", hashes) == "é"


def test_files_beside_it_are_part_of_the_hash_and_edits_do_not_reach_a_kept_copy(tmp_path):
    task = "import json\ndef a():\n    from nets import b\n    return json.dumps(b)"
    old = allow(tmp_path, task=task, nets="from sizes import b", sizes="b = 1")
    code.keep(tmp_path, old)
    new = allow(tmp_path, sizes="b = 2")
    assert old != new and code.load("task.py:a", new)() == "2"
    code._allowed.clear()
    with pytest.raises(BadInput, match="--code"):
        code.load("task.py:a", old)
    code.recall(tmp_path)
    assert code.load("task.py:a", old)() == "1"


def test_a_folder_from_someone_else_runs_no_code_unasked(tmp_path, monkeypatch):
    hashes = allow(tmp_path, task="a = 'theirs'")
    with monkeypatch.context() as theirs:
        theirs.setattr(code, "user_state_path", lambda name: tmp_path / "their state")
        code.keep(tmp_path, hashes)
    code._allowed.clear()
    for trusted in "", tmp_path / "another":
        monkeypatch.setenv("FEDLEDGER_TRUST", str(trusted))
        code.recall(tmp_path)
        with pytest.raises(BadInput, match=r"another user.*FEDLEDGER_TRUST"):
            code.load("task.py:a", hashes)
    monkeypatch.setenv("FEDLEDGER_TRUST", str(tmp_path))
    code.recall(tmp_path)
    assert code.load("task.py:a", hashes) == "theirs"


def test_a_copy_that_differs_is_refused_and_not_run(tmp_path):
    hashes = allow(tmp_path, task="a = 1")
    (tmp_path / "mine.py").write_text("raise SystemExit")
    with pytest.raises(BadInput, match=r"mine\.py has the hash .* names task\.py"):
        code.adopt_files(hashes, [tmp_path / "mine.py"])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("a = 1\nb = (", r"task\.py, line 2: SyntaxError"),
        ("import json\n\njson.loads('{')", r"task\.py, line 3, in <module>: JSONDecodeError"),
        ("import nets\nnets.f()", r"nets\.py, line 2, in f: ZeroDivisionError"),
        ("import folder.nets", r"line 1, .*No module named 'folder'.*must be installed"),
        ("from . import nets", "found by `import name`"),
        ("import sys\nsys.exit(0)", "line 2.*SystemExit"),
        ("b = 1", "defines no a"),
    ],
)
def test_an_error_names_its_place(tmp_path, source, cause):
    with pytest.raises(BadInput, match=cause):
        code.load("task.py:a", allow(tmp_path, task=source, nets="def f():\n    1 / 0"))


def test_the_published_plan_has_no_local_code_and_no_path(tmp_path):
    for name in "task", "cheat", "policy":
        (tmp_path / f"{name}.py").write_text(f"{name} = 1")
    task = {"name": f"{tmp_path}/task.py:task", "start": f"{tmp_path}/model.safetensors"}
    local = {"behaviours": {"cheat.py:cheat": {"policy": "policy.py:policy"}}}
    plan = make_plan({"task": task, "local": local}, tmp_path / "plan.toml")
    assert len(plan.code) == 3 and list(plan.published.code) == ["task.py"]
    assert str(tmp_path) not in plan.published.model_dump_json()
    assert code.load(plan.published.task.name, plan.published.code) == 1

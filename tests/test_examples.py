"""Each example as its command runs it, in real federations that are cut down to two rounds."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"
RUNS = "federation at epsilon 4", "federation without DP"


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(name, *options, **smaller):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, "--rounds", "2", *map(str, options)])
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "user"))
        monkeypatch.delenv("FEDLEDGER_RUNS", raising=False)
        compare = __import__("compare")
        whole = compare.main
        with monkeypatch.context() as patch:
            patch.setattr(compare, "main", lambda make: make.__globals__.update(smaller) or whole(make))
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert not (tmp_path / "user").exists(), "it keeps a run or a budget among the user's own"
        said = capsys.readouterr().out
        return json.loads(said) if "--json" in options else said

    return run


def test_diagnosis_prints_every_row_and_keeps_disjoint_files(example, tmp_path):
    said = example("diagnosis", "--keep", tmp_path / "kept")
    rows = {line.rsplit(maxsplit=3)[0].strip(): line.split()[-3:] for line in said.splitlines() if line.strip()}
    for row in ("smallest peer alone", "average peer alone", *RUNS, "pooled"):
        assert 0.8 < float(rows[row][0]) <= 1
    patients = [line for file in (tmp_path / "kept").glob("*.csv") for line in file.read_text().splitlines()[1:]]
    assert len(patients) == len(set(patients)) == 569
    results = [json.loads((tmp_path / "kept" / run / "result.json").read_text()) for run in ("private", "plain")]
    assert [result["measured_on"] for result in results] == ["test", "test"]
    assert [f"{result['metrics']['auc']:.3f}" for result in results] == [rows[run][0] for run in RUNS]
    assert all(3.9 < peer["epsilon"] <= 4 for peer in results[0]["peers"])


def test_fraud_is_caught_far_above_chance(example):
    report = example("fraud", "--json", PAYMENTS=[8000, 4000, 2000], TEST=20_000)
    recall = {row: metrics["recall_at_1pct"] for row, metrics in report["metrics"].items()}
    assert min(recall.values()) > 0.1
    smallest, average, private, plain, pooled = recall.values()
    assert report["gap_closed"] == pytest.approx((plain - average) / (pooled - average))
    assert report["gain_for_smallest"] == pytest.approx(private - smallest)


def test_traffic_beats_repeating_the_last_count(example, tmp_path):
    report = example("traffic", "--json", "--keep", tmp_path / "kept", DAYS=[3, 10, 14])
    x, y = torch.load(tmp_path / "kept" / "test.pt")
    errors = {row: metrics["mae"] for row, metrics in report["metrics"].items()}
    assert max(errors[row] for row in (*RUNS, "pooled")) < 0.8 * (x[:, -1, :1].exp() - y).abs().mean()
    assert report["gain_for_smallest"] == pytest.approx(errors["smallest peer alone"] - errors[RUNS[0]])


def test_inspection_leaves_out_the_faulty_site(example):
    report = example("inspection", "--json", IMAGES=[100] * 7, TEST=20)
    *sound, faulty = report["peers"].values()
    assert all(peer[RUNS[1]]["used"] == 2 and peer[RUNS[1]]["earned"] > 0 for peer in sound)
    assert faulty[RUNS[1]]["used"] == faulty[RUNS[1]]["earned"] == 0
    assert report["metrics"][RUNS[1]]["f1"] > 0.8


def test_a_folder_to_keep_is_never_written_over(example, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        example("diagnosis", "--keep", tmp_path)
    assert "exists" in capsys.readouterr().err and not list(tmp_path.iterdir())

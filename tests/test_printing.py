"""What the commands say, apart from any federation."""

from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from fedledger.cli import run
from fedledger.cli.app import app
from fedledger.cli.output import print_fields, print_table
from fedledger.common.errors import BadInput


def test_fields_line_up_after_the_longest_name(capsys):
    print_fields(SimpleNamespace(f1=1, a_metric_with_a_long_name=2), ["f1", "a_metric_with_a_long_name"])
    assert capsys.readouterr().out.split("\n")[:2] == ["f1:" + " " * 24 + "1", "a_metric_with_a_long_name: 2"]


@pytest.mark.parametrize("command", ["check", "run"])
def test_data_in_place_of_a_plan_is_named_as_such(command):
    with pytest.raises(BadInput, match=r"north\.CSV holds data"):
        CliRunner().invoke(app, [command, "north.CSV"], catch_exceptions=False)


@pytest.mark.parametrize(("files", "recall"), [(["north.csv"], 0.0), ([], 0.9)])
def test_a_runs_result_names_each_peers_file_and_explains_a_low_recall(capsys, files, recall):
    figures = dict.fromkeys(["records", "score", "earned", "slashed", "epsilon", "epsilon_total"], 1)
    peers = [SimpleNamespace(name=f"peer-{n}", behaviour="honest", status="active", **figures) for n in (1, 2)]
    metrics = {"accuracy": 0.7, "recall": recall}
    run._print(SimpleNamespace(measured_on="test", metrics=metrics, rounds=[], total_s=1, peers=peers, home="h"), files)
    out = capsys.readouterr().out
    second = [line.split()[1] for line in out.splitlines() if line.startswith("peer-")]
    assert second == (["north.csv", "-"] if files else ["honest", "honest"])
    assert ("--threshold" in out) == (recall == 0)


def test_a_table_lines_up_wide_letters_and_wraps_a_reason(capsys):
    rows = [("病院", 1, "word " * 13), ("a", 1000, "")]
    rows = [SimpleNamespace(name=name, records=records, loss=None, reason=reason) for name, records, reason in rows]
    print_table(rows, ["name", "records", "loss", "reason"])
    first = "病院        1  " + " ".join(["word"] * 12)
    assert capsys.readouterr().out.splitlines() == ["name  records  reason", first, " " * 15 + "word", "a       1,000"]

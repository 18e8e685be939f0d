import json

import pytest
import torch
from typer.testing import CliRunner

from fedledger.cli.app import app
from fedledger.common.errors import BadInput
from fedledger.hosts.messages import Invite
from fedledger.learning.records import Records
from fedledger.learning.screening import screen
from fedledger.learning.tasks import load_task
from fedledger.learning.weights import Network
from fedledger.node.founder import resolve
from fedledger.node.trainer import Trainer
from fedledger.planfile import load_plan
from fedledger.privacy.randomness import Randomness


def sample(count, seed):
    """One record in five is a positive, far from the negatives."""
    y = (torch.arange(count) % 5 == 4).long()
    return Records(torch.randn(count, 6, generator=torch.Generator().manual_seed(seed)) + 4 * y[:, None], y)


def test_outliers_and_wrong_labels_are_muted_and_a_rare_class_is_not():
    records = sample(500, 1)
    records.x[0], records.x[1, 0], records.y[4] = 100, torch.nan, 0
    screened, findings = screen(records, sample(1000, 0))
    assert findings.large == [1, 2] and 5 in findings.isolated
    assert len(screened) == 500 and torch.equal(screened.y, records.y)
    assert screened.muted[[0, 1, 4]].all() and screened.muted.sum() < 20
    assert screened.muted[records.y == 1].sum() < 8
    rows = torch.arange(3, 40)
    assert torch.equal(screen(records.take(rows), sample(1000, 0))[0].muted, screened.muted[rows])


def test_the_peers_own_records_are_no_reference():
    with pytest.raises(BadInput, match="the peer's own"):
        screen(sample(100, 0), sample(100, 0).take(torch.arange(100).flip(0)))
    with pytest.raises(BadInput, match="at least 50"):
        screen(sample(100, 0), sample(10, 1))


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(("validation", "a", "b")):
        records = sample(200, seed)
        records.x[:, 1:] -= 4 * records.y[:, None]
        records.x[:, 0] -= 2 * records.y
        if name == "a":
            records.x[2] = 1000
        rows = [",".join(map(str, [*x, y])) for x, y in zip(records.x.tolist(), records.y.tolist(), strict=True)]
        (tmp_path / f"{name}.csv").write_text("\n".join(["a,b,c,d,e,f,sick", *rows]))
    (tmp_path / "plan.toml").write_text(
        '[task]\nname = "table"\nlabel = "sick"\nvalidation = "validation.csv"\n[local]\ndata = ["a.csv", "b.csv"]'
    )
    return tmp_path


def test_a_muted_record_changes_neither_the_update_nor_the_cost(folder):
    plan = resolve(load_plan(folder / "plan.toml", ["local.screen=schema"]))
    task = load_task(plan)
    network, screened, unscreened = Network(task.model()), task.sites()[0](), task.read(folder / "a.csv")
    base = network.weights()

    def train(records):
        trainer = Trainer(plan, network, task.recipe(), records)
        return trainer.whole, trainer.train(1, base, records, Randomness(bytes(32)))

    cost, update = train(screened)
    assert screened.muted.nonzero().tolist() == [[2]]
    assert cost == train(unscreened)[0] and not torch.equal(update, train(unscreened)[1])
    screened.x[2] *= -1
    assert torch.equal(update, train(screened)[1])


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False).stdout


def test_the_owner_sees_what_is_published(folder):
    shown = check(folder / "plan.toml")
    assert 'the label "sick": "0" (80%), "1" (20%)' in shown and "b.csv fits the plan: 200 records" in shown


def test_a_peer_checks_its_file_with_the_invite_alone(folder):
    plan = resolve(load_plan(folder / "plan.toml")).published
    invite = Invite(name="a", role="peer", gateway="https://", certificate="", token="0" * 64, plan=plan, records=None)
    (folder / "invite").write_bytes(invite.encode())
    (folder / "validation.csv").unlink()
    (found,) = json.loads(check(folder / "invite", folder / "a.csv", "--screen", "schema", "--json"))["files"]
    assert (found["records"], found["screening"]["large"]) == (200, [3])
    assert "The first is row 4" in found["notes"][0]
    (folder / "a.csv").write_text("a,b,c,d,e,sick\n1,2,3,4,5,0")
    with pytest.raises(BadInput, match='no column "f"'):
        check(folder / "invite", folder / "a.csv")

"""A user's own task, without a network."""

import base64
import os
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from fedledger import BadInput
from fedledger.learning.tasks import load_task, network_of
from fedledger.learning.tasks.datasets import to_records
from fedledger.learning.weights import Network
from fedledger.network.home import Home
from fedledger.network.preflight import check_unchanged, preflight
from fedledger.node.founder import first_network, resolve
from fedledger.node.trainer import Trainer
from fedledger.planfile import make_plan
from fedledger.privacy.randomness import Randomness

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

X, Y = torch.arange(900.0).reshape(300, 3), torch.arange(300) % 2
HEAD = """\
import numpy as np, torch, fedledger
from torch import nn
from torch.utils import data as utils
def loader(*given, **named):
    return utils.DataLoader(utils.TensorDataset(*made()), *given, **named)
def made(n=200):
    x = torch.randn(n, 3)
    return x, (x[:, 0] > 0).long()
parts = dict(model=lambda: nn.Linear(3, 2), data=lambda site: made(50 + site.index), validation=made)
def make_task():
    return fedledger.Task(**parts)
"""
CLIENT = """
from flwr.client import NumPyClient
def net():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
class Client(NumPyClient):
    def __init__(self, x, y):
        self.net, self.x, self.y = net(), x, y
    def get_parameters(self, config):
        return [value.numpy() for value in self.net.state_dict().values()]
    def fit(self, parameters, config):
        self.net.load_state_dict({k: torch.tensor(v) for k, v in zip(self.net.state_dict(), parameters)})
        for _ in range(20):
            self.net.zero_grad()
            nn.functional.cross_entropy(self.net(self.x), self.y).backward()
            for weight in self.net.parameters():
                weight.data -= 0.5 * weight.grad
        return self.get_parameters({}), len(self.y), {}
def client(site):
    x, y = made()
    return Client(x, y ^ site.index).to_client()
parts |= dict(model=net, client=client)
"""


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(source="", *overrides):
        (tmp_path / "task.py").write_text(HEAD + source)
        return make_plan({"task": {"name": "task.py:make_task"}, "local": {"peers": 2}}, tmp_path / "p.toml", overrides)

    return plan_of


def checked(plan):
    return preflight(plan, lambda _: None)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


@pytest.mark.parametrize(
    "data",
    [
        [X, Y],
        (X.numpy().astype(">f4"), Y.tolist()),
        {"label": Y, "image": X},
        TensorDataset(X, Y),
        Subset(TensorDataset(X, Y), range(300)),
        DataLoader(TensorDataset(X, Y), 7),
        DataLoader(TensorDataset(X, Y), None, sampler=[list(range(9)), list(range(9, 300))]),
        DataLoader(Stream(), 7, num_workers=2),
        [(x.numpy(), int(y)) for x, y in zip(X, Y, strict=True)],
        [{"img": x, "label": y} for x, y in zip(X, Y, strict=True)],
    ],
    ids=range(10),
)
def test_every_form_of_data_gives_the_same_records(data):
    records = to_records(data)
    assert torch.equal(records.x, X) and torch.equal(records.y, Y)


def test_several_inputs_keep_their_order_and_a_loader_its_sampler():
    for data in (X, Y, Y), ((X, Y), Y), TensorDataset(X, Y, Y):
        assert [part.ndim for part in to_records(data).x] == [2, 1]
    assert len(to_records(DataLoader(TensorDataset(X, Y), 4, sampler=SubsetRandomSampler(range(9))))) == 9


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("data=lambda site: None", "peer 1: it is None"),
        ("data=lambda site: made()[0]", "no labels"),
        ("data=lambda site: (made()[0], made(9)[1])", "a row for each record"),
        ("data=lambda site: made(0)", "no records"),
        ("data=lambda site: [(torch.ones(n), 0) for n in (2, 3)]", "differ in shape"),
        ("data=lambda site: (made(2)[0], ['a', 'b'])", "needs numbers"),
        ("data=lambda site: (made()[0] / 0, made()[1])", "record 0 has a missing or infinite input"),
        ("data=lambda site: (made(2)[0], [0, 2])", "record 1 has the label 2.*classes 0 to 1"),
        ("data=lambda site: (torch.ones(2, 4), [0, 1])", r"model fails on records of torch.float32 \[4\]"),
        ("data=lambda site: open('absent')", r"task\.py, line 12, in <lambda>: FileNotFoundError"),
        ("data=lambda site: loader(7, drop_last=True)", "would lose records"),
        ("data=lambda site: loader(7, sampler=utils.WeightedRandomSampler([1] * 200, 200))", "repeats records"),
        ("data=lambda site: made(50)", "peer-2 is the same as the data of peer-1"),
        ("data=lambda site: made(200 + site.index)", "peer-1 is the same as the validation data"),
        ("test=lambda: made(51)", "the test data is the same as the data of peer-2"),
        ("validation=lambda: (made()[0], torch.eye(2)[made()[1]])", "one-hot"),
        ("data=[made()]", "each of the 2 peers"),
        ("model=lambda: None", "should be a torch.nn.Module"),
        ("loss=nn.CrossEntropyLoss", r"loss=CrossEntropyLoss\(\)"),
        ("model=nn.Sequential(nn.Linear(3, 2), nn.Softmax(1))", "returns probabilities"),
        ("model=nn.Sequential(nn.Linear(3, 1), nn.Sigmoid(), nn.Flatten(0))", "returns probabilities"),
        ("optimizer=None", 'Did you mean "optimiser"'),
        ("data=lambda site: {'x': made()[0], 'class': made()[1]}", "needs the label under"),
        ("loss=nn.BCELoss()", "BCEWithLogitsLoss"),
        ("metrics={'m': lambda outputs, y: outputs}", "the metric m"),
        ("validaton=1", r"line 11, in make_task: TypeError.*validaton"),
        ("model=lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))", "GroupNorm"),
    ],
)
def test_a_bad_task_is_refused_before_the_start(plan_of, change, cause):
    with pytest.raises(BadInput, match=cause):
        checked(plan_of(f"parts |= dict({change})"))


@pytest.mark.parametrize(("width", "index"), [(2, 9), (2, -1), (40, 9)])
def test_an_index_out_of_range_is_found_in_any_of_a_peers_records(plan_of, width, index):
    source = (
        f"def tokens(last):\n    x = torch.randint(9, (200, {width}))\n    x[77, -1] = last\n    return x, made()[1]\n"
        f"parts |= dict(model=nn.EmbeddingBag(9, 2), validation=tokens(0), data=[tokens(1), tokens({index})])"
    )
    with pytest.raises(BadInput, match=r"peer 2: the model fails on records"):
        checked(plan_of(source))


def test_members_agree_on_what_a_model_draws_beside_its_weights(plan_of):
    source = """
class Drawn(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.mix, self.order = torch.randn(3, 3), np.random.permutation(3)
    def forward(self, x):
        return super().forward(x[:, self.order] @ self.mix)
parts["model"] = Drawn
"""
    one, other = (network_of(load_task(plan_of(source).published)) for _ in range(2))
    assert torch.equal(one.outputs(one.weights(), X), other.outputs(one.weights(), X))


def test_a_dicts_inputs_reach_forward_by_name(plan_of):
    source = """
class Two(nn.Linear):
    def forward(self, a, b, c=None):
        return super().forward(a - b)
x, y = made()
parts |= dict(model=Two(3, 2), validation=dict(y=y, b=x * 0, a=x), test=dict(a=x, c=x, y=y))
parts["inputs"] = lambda path: dict(b=x * 0, a=x)
"""
    task = load_task(plan_of(source))
    for a, b in task.validation().x, task.inputs(None):
        assert a.any() and not b.any()
    with pytest.raises(BadInput, match="lacks 'b'"):
        task.test()


def test_the_model_needs_no_data(plan_of):
    task = load_task(plan_of("parts |= dict(data=lambda site: 1 / 0, validation=lambda: 1 / 0)").published)
    assert Network(task.model()).size == 8 and task.recipe().loss is None


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_shared_model_is_copied_whatever_it_has_computed(plan_of):
    task = load_task(plan_of("net = nn.utils.weight_norm(nn.Linear(3, 2))\nparts['model'] = lambda: net"))
    task.model().bias.data.fill_(7)
    assert task.model()(torch.zeros(1, 3)).max() < 1


def test_a_random_split_is_the_same_in_every_call(plan_of):
    split = "split = lambda: torch.utils.data.random_split(torch.utils.data.TensorDataset(*made()), [100, 100])\n"
    task = load_task(plan_of(split + "parts |= dict(data=lambda site: split()[0], validation=lambda: split()[1])"))
    first = task.validation().x
    torch.manual_seed(1)
    assert len(torch.cat([first, task.sites()[0]().x]).unique(dim=0)) == 200


@pytest.mark.parametrize(
    ("labels", "loss", "problem"),
    [("(x[:, :1] > 0).float()", "BCEWithLogitsLoss", "classification"), ("x[:, 0].double()", "MSELoss", "regression")],
)
def test_labels_and_torchs_losses_fit_a_single_output(plan_of, tmp_path, labels, loss, problem):
    made = f"def made(n=200):\n    x = torch.randn(n, 3)\n    return x, {labels}\n"
    plan = checked(plan_of(f"{made}parts |= dict(model=nn.Linear(3, 1), validation=made, loss=nn.{loss}())"))
    records, task = load_task(plan).validation(), load_task(plan.published)
    right = records.x[:, :1] * (1 if problem == "regression" else 1e4)
    assert plan.task.problem == problem and task.recipe().loss(right, records.y) < 1e-3
    np.savez(tmp_path / "new.npz", x=records.x.double())
    assert torch.equal(task.inputs(tmp_path / "new.npz"), records.x)


def test_a_run_does_not_go_on_with_other_data_or_code(plan_of, tmp_path):
    source, file = "parts['data'] = lambda site: tuple(np.load(site.path).values())", tmp_path / "a.npz"
    np.savez(file, x=X, y=Y)
    settings = "local.peers=1", "local.data=['a.npz']"
    plan, home = checked(plan_of(source, *settings)), Home(tmp_path / "home")
    for again in plan, checked(plan_of(source, *settings)):
        with home.claim(again):
            check_unchanged(plan, load_task(plan))
    with pytest.raises(BadInput, match=r"another task\.py"), home.claim(checked(plan_of(source + "\n", *settings))):
        pass
    np.savez(file, x=X, y=1 - Y)
    with pytest.raises(BadInput, match=r"a\.npz changed"), home.claim(checked(home.manifest.plan)):
        pass
    with pytest.raises(BadInput, match=r"a\.npz has changed"):
        check_unchanged(plan, load_task(plan))


def test_a_start_is_the_first_model_if_it_fits(plan_of, tmp_path):
    plan, model = resolve(plan_of("", "task.start=old.safetensors")), nn.Linear(3, 2)
    with pytest.raises(BadInput, match="cannot be read"):
        first_network(plan, load_task(plan))
    safetensors.torch.save_file(model.state_dict(), tmp_path / "old.safetensors")
    assert torch.equal(first_network(plan, load_task(plan)).weights(), Network(model).weights())
    safetensors.torch.save_file(nn.Linear(4, 2).state_dict(), tmp_path / "old.safetensors")
    with pytest.raises(BadInput, match=r"does not fit.*size mismatch for weight"):
        first_network(plan, load_task(plan))


def test_a_start_brings_the_buffers_that_its_export_drew(plan_of, tmp_path):
    source = "def net():\n    (m := nn.Linear(3, 2)).register_buffer('b', torch.randn(3), False)\n    return m\n"
    plan = resolve(plan_of(source + "parts['model'] = net", "task.start=old.safetensors"))
    about = {"buffers": base64.b64encode(safetensors.torch.save({"b": torch.ones(3)})).decode()}
    safetensors.torch.save_file(nn.Linear(3, 2).state_dict(), tmp_path / "old.safetensors", about)
    assert first_network(plan, load_task(plan)).module.b.tolist() == [1, 1, 1]


def test_each_flower_client_trains_its_own_peers_update(plan_of):
    plan = checked(plan_of(CLIENT, "privacy.mode=off"))
    task, validation = load_task(plan.published), load_task(plan).validation()
    network, accuracies = Network(task.model()), []
    base = network.weights()
    for records in (load() for load in load_task(plan).sites()):
        trainer = Trainer(plan, network, task.recipe(), records)
        change = trainer.train(1, base, records, Randomness())
        assert change[network.trained :].any()  # BatchNorm's statistics.
        accuracies.append(task.metrics(network.outputs(base + change, validation.x), validation.y)["accuracy"])
    assert accuracies[0] > 0.9 and accuracies[1] < 0.1
    with pytest.raises(BadInput, match="reads its own records"):
        trainer.train(1, base, replace(records, y=1 - records.y), Randomness())


def test_a_flower_client_is_refused_with_privacy_or_with_another_model(plan_of):
    with pytest.raises(BadInput, match=r'training loop is its own.*mode = "off"'):
        checked(plan_of(CLIENT))
    with pytest.raises(BadInput, match="get_parameters gives the shapes"):
        checked(plan_of(CLIENT + "parts['model'] = nn.Linear(3, 2)", "privacy.mode=off"))

import gzip

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits

from fedledger import FedledgerError
from fedledger.common.files import Unreadable
from fedledger.learning.split import deal
from fedledger.learning.tasks import fashion_mnist, load_task
from fedledger.learning.weights import Network, parse
from fedledger.plan import DEFAULTS, MAX_PEERS
from fedledger.planfile import make_plan


def test_digits_are_scikit_learns_in_three_disjoint_parts():
    task = load_task(make_plan({}), 3)
    parts = task.train(np.arange(len(task.labels()))), task.test(), task.validation()
    x, y = torch.cat([part.x for part in parts]), torch.cat([part.y for part in parts])
    assert len(x.unique(dim=0)) == 1797 and y.bincount().tolist() == np.bincount(load_digits().target).tolist()


@pytest.mark.parametrize(
    ("name", "model"), [(name, model) for name in ("digits", "fashion-mnist") for model in DEFAULTS[name].models]
)
def test_each_model_fits_its_task_and_no_plan_leaves_a_peer_without_records(name, model):
    task = load_task(make_plan({"task": {"name": name, "model": model}}), 0)
    network, records = Network(task.model()), task.validation()
    assert network.outputs(network.weights(), records.x).shape == (len(records), 10)
    assert len(task.labels()) >= MAX_PEERS


def test_fashion_mnist_is_split_and_scaled_as_documented():
    task = load_task(make_plan({"task": {"name": "fashion-mnist", "model": "mlp"}}), 0)
    x = task.validation().x
    assert (len(task.labels()), len(x), len(task.test().y)) == (58_000, 2000, 10_000)
    assert abs(x.mean()) < 0.02 and abs(x.std() - 1) < 0.02


def test_histograms_depend_on_their_own_image_alone_and_tell_the_classes_apart():
    task = load_task(make_plan({"task": {"name": "fashion-mnist", "model": "histograms"}}), 0)
    known, some = task.validation(), task.train(np.arange(500))
    assert torch.allclose(task.train(np.array([77])).x[0], some.x[77], atol=1e-4)
    assert torch.allclose(some.x.norm(dim=1), torch.tensor(16.0))
    means = torch.stack([known.x[known.y == label].mean(0) for label in range(10)])
    assert (torch.cdist(some.x, means).argmin(1) == some.y).float().mean() > 0.75
    assert task.encode(np.stack([np.zeros(784), np.full(784, 255)])).isfinite().all()


def test_a_fashion_mnist_file_with_another_checksum_is_refused(tmp_path, monkeypatch):
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(b"other"))
    monkeypatch.setattr(fashion_mnist, "DEBIAN", tmp_path / "absent")
    monkeypatch.setattr(fashion_mnist, "MAKERS", tmp_path.as_uri())
    with pytest.raises(FedledgerError, match="checksum"):
        fashion_mnist._fetch("t10k-labels-idx1")


@given(st.integers(1, 50), st.none() | st.floats(0.001, 100), st.integers(0, 99))
def test_shards_are_disjoint_and_of_one_size(peers, alpha, seed):
    shards = deal(np.arange(200) % 10, peers, alpha, seed)
    assert [len(shard) for shard in shards] == [200 // peers] * peers
    assert len(set(np.concatenate(shards))) == 200 // peers * peers


@given(st.binary(min_size=32, max_size=32), st.text())
def test_weights_come_back_from_a_file_bit_for_bit(raw, header):
    network = Network(torch.nn.Linear(3, 2))
    found, tensors = parse(network.encode(torch.frombuffer(bytearray(raw), dtype=torch.float32), header))
    assert (found, network.decode(tensors).numpy().tobytes()) == (header, raw)


@given(st.integers(0, 200), st.binary(min_size=1, max_size=8))
def test_a_damaged_file_is_unreadable_or_still_has_the_models_size(at, junk):
    network = Network(torch.nn.Linear(3, 2))
    data = network.encode(torch.ones(8), "header")
    try:
        weights = network.decode(parse(data[:at] + junk + data[at + len(junk) :])[1])
    except Unreadable:
        return
    assert weights.shape == (8,)

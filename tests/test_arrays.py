"""A peer's own file of records."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from fedledger import BadInput
from fedledger.learning.tasks import load_task
from fedledger.planfile import make_plan

TASK = load_task(make_plan({}), 0)
X, Y = (part[:20] for part in load_digits(return_X_y=True))


@pytest.fixture
def read(tmp_path):
    def read(save=np.savez, **arrays):
        save(tmp_path / "own.npz", **arrays)
        return TASK.read(tmp_path / "own.npz")

    return read


def test_own_records_are_encoded_as_the_tasks_are_and_each_on_its_own(read):
    own = read(x=X, y=Y)
    public = torch.cat([TASK.train(np.arange(len(TASK.labels()))).x, TASK.test().x, TASK.validation().x])
    assert all((public == record).all(1).any() for record in own.x)
    assert torch.equal(read(x=X[:1], y=Y[:1]).x, own.x[:1])


@pytest.mark.parametrize(
    "arrays",
    [
        {"X": X, "Y": Y, "ids": Y},
        {"x": X.reshape(-1, 8, 8).astype(np.uint8), "y": Y.astype(float)[:, None]},
        {"x": np.asfortranarray(X).astype(">f8"), "y": Y.astype(">i2"), "save": np.savez_compressed},
    ],
)
def test_other_ways_to_save_them_give_the_same_records(read, arrays):
    found, clean = read(**arrays), read(x=X, y=Y)
    assert torch.equal(found.x, clean.x) and torch.equal(found.y, clean.y)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": X}, "has no array y"),
        ({"x": X[:0], "y": Y[:0]}, "holds 0 values"),
        ({"x": X[:, :10], "y": Y}, "8 by 8"),
        ({"x": X / 16, "y": Y}, "pixels from 0 to 16"),
        ({"x": X * np.nan, "y": Y}, "goes from nan"),
        ({"x": X, "y": Y[1:]}, "one label for each of the 20"),
        ({"x": X, "y": Y + 1}, r"y\[9\] is 10"),
        ({"x": X, "y": Y.astype(str)}, "should hold numbers"),
        ({"x": X.astype(object), "y": Y}, "cannot be read"),
    ],
)
def test_a_bad_file_names_its_cause(read, arrays, cause):
    with pytest.raises(BadInput, match=rf"own\.npz.*{cause}"):
        read(**arrays)

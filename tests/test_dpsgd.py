from itertools import islice

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from fedledger.common.errors import BadInput
from fedledger.learning.objective import Objective
from fedledger.learning.records import Records, size_of
from fedledger.privacy.accountant import Mechanism
from fedledger.privacy.clipping import Clipper
from fedledger.privacy.dpsgd import private_gradients
from fedledger.privacy.randomness import Randomness

KEY = b"test"


class Noiseless(Randomness):
    def normal(self, n, sigma):
        return torch.zeros(n)


def telltale(n, people=None):
    """A model and records such that record i alone moves column i of the weight."""
    model = nn.Linear(n, 2, bias=False)
    nn.init.zeros_(model.weight)
    return model, Records(torch.eye(n), torch.zeros(n, dtype=torch.long), people)


def clipped_sum(model, records, clip):
    return Clipper(model, records, clip, Objective()).total(torch.arange(size_of(records)))


def flat(gradient):
    return torch.cat([part.flatten() for part in gradient])


@pytest.fixture(scope="module")
def columns():
    gradients = private_gradients(*telltale(20), Mechanism(1, 0.25), Noiseless(KEY))
    return np.array([weight[1].numpy() for (weight,) in islice(gradients, 1500)])


def test_batches_are_poisson(columns):
    chosen = columns != 0
    assert all(stats.binomtest(count, len(chosen), 0.25).pvalue > 1e-5 for count in chosen.sum(0))
    assert chosen.sum(1).var() == pytest.approx(20 * 0.25 * 0.75, rel=0.15)  # Batches of a fixed size would give 0.
    assert (chosen[1:] & chosen[:-1]).mean() == pytest.approx(0.25**2, rel=0.15)  # Epochs would give nearly 0.


def test_the_divisor_is_the_expected_batch_size(columns):
    assert np.unique(columns) == pytest.approx([0, 0.5 / (0.25 * 20)])


def test_people_are_sampled_whole_and_the_divisor_counts_people():
    people = torch.tensor([7, 2, 7, 9, 7, 2, 7, 40])
    gradients = private_gradients(*telltale(8, people), Mechanism(1, 0.25), Noiseless(KEY))
    columns = np.array([weight[1].numpy() for (weight,) in islice(gradients, 400)])
    for person in people.unique():
        theirs = columns[:, people == person]
        assert (theirs == theirs[:, :1]).all()
        assert np.unique(theirs.sum(1)) == pytest.approx([0, 0.5 / (0.25 * 4)])
        assert stats.binomtest(np.count_nonzero(theirs[:, 0]), len(theirs), 0.25).pvalue > 1e-5


def test_dropout_masks_do_not_follow_torchs_seed():
    def run():
        torch.manual_seed(0)
        layer, records = telltale(100)
        return flat(next(private_gradients(nn.Sequential(nn.Dropout(), layer), records, Mechanism(1, 1), Noiseless())))

    assert not torch.equal(run(), run())


@pytest.mark.parametrize(("noise", "clip"), [(1.7, 1.0), (0.6, 0.1)])
def test_the_noise_has_the_accounted_size_in_every_weight(noise, clip):
    model, records = nn.Linear(50, 40), Records(torch.randn(8, 50), torch.arange(8))
    gradients = private_gradients(model, records, Mechanism(noise, 1), Randomness(KEY), clip)
    added = torch.stack([flat(gradient) * 8 for gradient in islice(gradients, 100)]) - flat(
        clipped_sum(model, records, clip)
    )
    assert stats.kstest(added.flatten() / (noise * clip), "norm").pvalue > 1e-4
    assert added.std(0).min() > 0.6 * noise * clip
    assert len(added[0].unique()) > 0.99 * added.shape[1]


def test_an_empty_batch_gives_noise_all_the_same():
    model, records = telltale(1000)
    mechanism = Mechanism(2, 1e-6)
    assert not next(private_gradients(model, records, mechanism, Noiseless(KEY)))[0].any()
    assert next(private_gradients(model, records, mechanism, Randomness(KEY)))[0].std() == pytest.approx(
        2 / 1e-3, rel=0.1
    )


def test_each_gradient_is_at_the_current_weights():
    model, records = telltale(4)
    for (gradient,) in islice(private_gradients(model, records, Mechanism(1, 1), Noiseless()), 3):
        torch.testing.assert_close(gradient, clipped_sum(model, records, 1)[0] / 4)
        model.weight.detach().sub_(gradient, alpha=5)


@pytest.mark.parametrize(("kind", "rate"), [(Randomness, 1), (Noiseless, 0.5)], ids=["noise", "sampling"])
def test_no_seed_repeats_a_run(kind, rate):
    def run():
        torch.manual_seed(0)
        np.random.seed(0)
        return flat(next(private_gradients(*telltale(100), Mechanism(1, rate), kind())))

    assert not torch.equal(run(), run())


def test_no_records_is_an_error_and_not_nan():
    model, records = telltale(2)
    with pytest.raises(BadInput, match="no records"):
        next(private_gradients(model, records.take(torch.arange(0)), Mechanism(1, 1), Randomness()))

import copy
import math
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from fedledger.common.errors import FedledgerError
from fedledger.privacy.randomness import _BLOCK, Randomness

KEY = b"test"


class Stuck(Randomness):
    """Gives the words that it is told to, one for each draw."""

    def __init__(self, *words):
        self.words = iter(words)

    def split(self):
        return self

    def _fill(self, words):
        words.view(np.uint32)[:] = next(self.words)


def in_fork(work):
    ours, theirs = multiprocessing.Pipe()

    def child():
        try:
            theirs.send(work())
        except FedledgerError as error:
            theirs.send(str(error))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    assert ours.poll(60)
    process.join()
    return ours.recv()


@given(st.integers(0, 5000), st.binary())
def test_a_key_decides_the_stream(n, key):
    values = Randomness(key).normal(n)
    assert values.shape == (n,) and values.dtype == torch.float32
    assert torch.equal(values, Randomness(key).normal(n))
    assert torch.equal(Randomness(key).sample(n, 0.5), Randomness(key).sample(n, 0.5))
    assert not torch.equal(Randomness(key).normal(8), Randomness(key + b"x").normal(8))


@pytest.mark.parametrize("key", [None, KEY])
def test_draws_do_not_repeat(key):
    randomness = Randomness(key)
    assert not torch.equal(randomness.normal(8), randomness.normal(8))


def test_the_distributions():
    assert stats.binomtest(len(Randomness(KEY).sample(200_000, 0.3)), 200_000, 0.3).pvalue > 1e-4
    assert stats.kstest(Randomness(KEY).normal(200_000, 3), "norm", (0, 3)).pvalue > 1e-4


def test_no_block_or_split_repeats_another():
    randomness = Randomness(KEY)
    blocks = [*randomness.normal(2 * _BLOCK).split(_BLOCK), *(randomness.split().normal(_BLOCK) for _ in range(2))]
    assert (torch.corrcoef(torch.stack(blocks)) - torch.eye(4)).abs().max() < 0.005


def test_the_tails_have_the_right_mass_and_shape():
    values = Randomness(KEY).normal(4_000_000, 0.25).numpy() * 4
    for side in (values, -values):
        far = side[side > 3]
        assert stats.binomtest(len(far), len(values), stats.norm.sf(3)).pvalue > 1e-4
        assert stats.kstest(far, stats.truncnorm(3, math.inf).cdf).pvalue > 1e-4


def test_the_extreme_words_give_far_but_finite_values():
    assert 26 < Stuck(2**31 - 1, 0).normal(1) == -Stuck(2**31, 0).normal(1) < 27
    assert Stuck(2**31, 2**32 - 1).normal(1).item() == pytest.approx(stats.norm.ppf(2**-11))
    assert Stuck(2**31 - 2**21 - 1, 0).normal(1).item() == pytest.approx(stats.norm.isf(2**-11))
    assert 0 < Stuck(0, 0).normal(1) == -Stuck(2**32 - 1, 0).normal(1)


@given(st.floats(1e-6, 1))
def test_the_true_sampling_rate_is_at_or_just_under_the_accounted_one(rate):
    allowed = math.floor(rate * 2**32)  # How many of the 2^32 words may select a record.
    assert len(Stuck(allowed - 257).sample(1, rate)) == 1
    assert rate == 1 or len(Stuck(allowed).sample(1, rate)) == 0


def test_rate_one_takes_every_record():
    assert Stuck(2**32 - 1).sample(3, 1.0).tolist() == [0, 1, 2]


def test_copies_of_an_unkeyed_generator_share_nothing():
    randomness = Randomness()
    randomness.normal(4)
    draws = [in_fork(lambda: randomness.normal(4).tolist()) for _ in range(2)]
    draws += [one.normal(4).tolist() for one in (pickle.loads(pickle.dumps(randomness)), randomness)]
    assert len({tuple(draw) for draw in draws}) == 4


def test_a_keyed_stream_cannot_be_copied():
    randomness = Randomness(KEY)
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError):
            duplicate(randomness)
    assert "forked process" in in_fork(lambda: randomness.normal(4).tolist())

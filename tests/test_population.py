import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedledger.common.errors import BadInput
from fedledger.learning.population import seats
from fedledger.learning.records import Records
from fedledger.learning.split import Hand, deal, deal_hands
from fedledger.planfile import make_plan


class Numbered:
    """Each record's input is its row."""

    def __init__(self, y=None, sites=()):
        self.y, self._sites = torch.arange(58_000) % 10 if y is None else y, sites

    def sites(self):
        return [lambda rows=rows: self.train(np.array(rows)) for rows in self._sites]

    def labels(self):
        return self.y.numpy()

    def train(self, rows):
        return Records(torch.from_numpy(rows), self.y[rows])

    def validation(self):
        return self.train(np.arange(100))


def seated(task=None, **local):
    return seats(make_plan({"local": local, "round": {"min_peers": 1}}).local, task or Numbered())


def rows(seat):
    return seat.records().x.tolist()


def test_a_plan_that_says_nothing_cuts_one_permutation_into_equal_shards():
    expected = np.random.default_rng(3).permutation(58_000).reshape(10, -1).tolist()
    assert [rows(seat) for seat in seated(peers=8, seed=3, behaviours={"noise": 1, "flip-labels": 1})] == expected


def test_each_peer_can_have_its_own_size_skew_and_wrong_labels():
    even, skewed, noisy = seated(
        peers=3, records=[300, 4000, 8000], split=["iid", "dirichlet:0.05", "iid"], label_noise=[0, 0, 0.6]
    )
    assert [(seat.size, len(seat.records())) for seat in (even, skewed, noisy)] == [(n, n) for n in (300, 4000, 8000)]
    assert even.records().y.bincount().max() < 50 and skewed.records().y.bincount().max() > 1200
    wrong = [(seat.records().y != seat.records().x % 10).float().mean() for seat in (even, noisy)]
    assert wrong == [0, pytest.approx(0.54, abs=0.02)]
    assert torch.equal(noisy.records().y, noisy.records().y)


@pytest.mark.parametrize("split", ["iid", "dirichlet:0.5"])
def test_further_peers_leave_the_honest_shards_alone_and_stand_in_for_one_another(split):
    def cast(**behaviours):
        return [rows(seat) for seat in seated(peers=8, records=4000, split=split, behaviours=behaviours)]

    *honest, ninth = cast(honest=1)
    assert cast(noise=20)[:8] == honest
    assert cast(copy=2) == [*honest, ninth, ninth]
    assert cast(split=2) == [*honest, ninth[::2], ninth[1::2]]


def test_the_weak_cast():
    behaviours = {"small": 1, "late": {"sole_classes": [8, 9]}, "noisy-labels": 1, "inflate": 1}
    *honest, small, late, noisy, inflate = seated(peers=8, records=4000, behaviours=behaviours)
    assert (small.size, late.size, inflate.size, len(inflate.records())) == (200, 4000, 40_000, 4000)
    assert max(seat.records().y.max() for seat in (*honest, small)) == 7
    assert set(late.records().y.tolist()) == set(range(10))
    assert (noisy.records().y != noisy.records().x % 10).float().mean() == pytest.approx(0.45, abs=0.03)


def test_skewed_sizes_keep_their_total():
    sizes = [seat.size for seat in seated(peers=8, records=1000, size_skew=1)]
    assert 8000 - 8 <= sum(sizes) <= 8000 and max(sizes) > 3 * min(sizes) > 0


def test_numbers_are_skewed_and_blurred_too():
    task = Numbered(torch.randn(5000, generator=torch.Generator().manual_seed(0)) * 20 + 100)
    skewed = seated(task, peers=6, records=200, split="dirichlet:0.05")
    assert torch.stack([seat.records().y.mean() for seat in skewed]).std() > 5
    records = seated(task, peers=1, label_noise=0.5)[0].records()
    assert (records.y != task.y[records.x]).float().mean() == pytest.approx(0.5, abs=0.03)
    assert records.y.mean() == pytest.approx(100, abs=4)


def test_a_copy_of_a_site_spends_that_sites_budget_and_a_free_rider_does_not():
    everyone = seated(Numbered(sites=[range(40), range(40, 100)]), peers=2, behaviours={"flip-sign": 2, "noise": 1})
    assert [(seat.site, seat.holder, seat.size) for seat in everyone] == [
        *[(0, 0, 40), (1, 1, 60)] * 2,
        (None, 4, 40),
    ]
    assert rows(everyone[3]) == list(range(40, 100))


def test_costs_lie_along_their_range():
    local = {"peers": 4, "round_cost": [1, 5], "behaviours": {"noise": 1, "false-bid": 1, "late": {"round_cost": 9}}}
    assert [seat.round_cost for seat in seated(**local)] == [1.5, 2.5, 3.5, 4.5, 0, 3, 9]
    drawn = [[seat.round_cost for seat in seated(**local, costs="drawn", seed=seed)[:4]] for seed in (0, 0, 1)]
    assert drawn[0] == drawn[1] != drawn[2] and all(1 < cost < 5 for cost in drawn[0])


@pytest.mark.parametrize(
    ("local", "words"),
    [
        ({"peers": 8, "records": 8000}, "asks for 64,000 records, and the task has 58,000"),
        ({"behaviours": {"noise": {"records": 10**9}}}, "asks for 1,000,000,000 records"),
        ({"peers": 3, "records": [1, 2]}, "one for each of the 3 peers"),
        ({"records": [True]}, "integer"),
        ({"split": ["iid", "x", "iid", "iid"]}, "dirichlet:0.5"),
        ({"round_cost": [2, 1]}, "two ends of a range"),
        ({"behaviours": {"late": {"cuont": 1}}}, 'Did you mean "count"'),
        ({"behaviours": {"late": {"strength": 2}}}, "goes up to 1"),
        ({"behaviours": {"copy": {"strength": 2}}}, "no strength"),
        ({"behaviours": {"late": {"sole_classes": [10]}}}, "no such class"),
        ({"peers": 9, "behaviours": {"late": {"sole_classes": [8, 9]}}}, "are left outside"),
    ],
)
def test_what_cannot_be_dealt_is_refused(local, words):
    with pytest.raises(BadInput, match=words):
        seated(**local)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.builds(Hand, st.integers(0, 30), st.sampled_from([None, 0.001, 1.0])), max_size=6), st.booleans())
def test_hands_are_disjoint_and_of_their_sizes(hands, numbers):
    labels = np.arange(180) % 7
    shards = deal_hands(labels / 2 if numbers else labels, hands, 0)
    assert [len(shard) for shard in shards] == [hand.size for hand in hands]
    assert len({row for shard in shards for row in shard}) == sum(map(len, shards))
    assert [len(shard) for shard in deal(labels, 7, 0.5, 0)] == [25] * 7


def test_where_people_are_the_unit_sizes_count_them_and_none_is_cut_in_two():
    task = Numbered()
    task.sites = lambda: [lambda: Records(torch.arange(120), task.y[:120], torch.arange(120) // 3)]
    everyone = seated(task, peers=1, behaviours={"small": 1, "split": 2})
    assert [seat.size for seat in everyone] == [40, 10, 20, 20]
    assert all(set(seat.records().people.bincount().tolist()) <= {0, 3} for seat in everyone)

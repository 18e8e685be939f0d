"""Who holds which records in a federation on one machine, and what a round costs each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import torch

from ..common.code import choose
from ..common.errors import BadInput
from ..plan.local import Group, Local, alpha_of
from .behaviours import BEHAVIOURS, Behaviour
from .labels import Labels
from .records import Records, size_of
from .split import Hand, deal_hands
from .tasks import Task

Loader = Callable[[], Records]
_Source = tuple[Loader, int | None, int | None]  # With its site and its size, where it has them.
_SIZES, _COSTS, _LABELS, _ROWS = range(1, 5)  # Each has a random stream of its own.
_CONDUCT = "act", "joins", "effort", "answers", "colludes"  # Where a user's behaviour can differ from an honest peer.


@dataclass(frozen=True)
class Seat:
    behaviour: str
    records: Loader
    site: int | None = None
    """The place of its records among the task's sites, if they are a user's own."""
    place: int = 0
    holder: int = 0
    """The place of the first seat with this data set, whose privacy budget they all spend."""
    group: range = range(1)
    """The places of the further peers with this behaviour, or its own alone."""
    strength: float | None = None
    policy: str = "always"
    round_cost: float = 0.0
    record_cost: float = 0.0
    held: int | None = None
    """The number of its records, where that is known without loading them."""

    @cached_property
    def size(self) -> int:
        """What the owner admits it with: records, or people where privacy is for each person."""
        return _built_in(self.behaviour, self.strength).states(self.held or size_of(self.records()))


def behaviour_of(name: str, strength: float | None, hashes: Mapping[str, str]) -> Behaviour:
    behaviour = choose(name, BEHAVIOURS, hashes)
    if not isinstance(behaviour, Behaviour):
        raise BadInput(f"{name} should be a subclass of fedledger.learning.behaviours.Behaviour.")
    if name not in BEHAVIOURS and all(getattr(type(behaviour), key) is getattr(Behaviour, key) for key in _CONDUCT):
        raise BadInput(f"{name} would do just what an honest peer does. It should define act or joins.")
    if strength is not None:
        if name in BEHAVIOURS and not behaviour.strength:
            raise BadInput(f"[local] behaviours.{name} has no strength to set.")
        if strength > behaviour.most:
            raise BadInput(f"[local] behaviours.{name}.strength is {strength:g}, and goes up to {behaviour.most:g}.")
        behaviour.strength = strength
    return behaviour


def _built_in(name: str, strength: float | None) -> Behaviour:
    """A user's own behaviour is dealt as an honest peer is."""
    return behaviour_of(name, strength, {}) if name in BEHAVIOURS else Behaviour()


@dataclass(frozen=True)
class _DataSet:
    name: str
    behaviour: Behaviour
    settings: Group
    places: range
    group: range


def seats(local: Local, task: Task) -> list[Seat]:
    """In the plan's order."""
    sets, sites = _data_sets(local), [cache(site) for site in task.sites()]
    labels = cache(lambda: Labels.of(task.validation().y))
    loaders = _copied(local, sites, sets) if sites else _dealt(local, task, sets)
    everyone: list[Seat] = []
    for data, (load, site, held) in zip(sets, loaders, strict=True):
        behaviour, settings, first = data.behaviour, data.settings, data.places[0]
        if wrong := behaviour.label_noise if settings.label_noise is None else settings.label_noise:
            load = partial(_mislabelled, load, labels, wrong, [local.seed, _LABELS, first])
        holder = site if site is not None else data.group[0] if behaviour.colludes else first
        for part, place in enumerate(data.places):
            own, count = load, held
            if behaviour.identities == "split":
                own, count = partial(_part, load, part, len(data.places)), None
            costs, who = _costs(local, data, place), (site, place, holder, data.group)
            everyone.append(Seat(data.name, own, *who, settings.strength, settings.policy, *costs, count))
    return everyone


def _data_sets(local: Local) -> list[_DataSet]:
    sets, start = [], local.peers
    for place in range(local.peers):
        own = {
            key: items[place % len(items)]
            for key in ("records", "split", "label_noise")
            if (items := getattr(local, key))
        }
        alone = range(place, place + 1)
        sets.append(_DataSet("honest", _built_in("honest", None), Group(**own, policy=local.policy), alone, alone))
    for name, settings in local.behaviours.items():
        behaviour, group = _built_in(name, settings.strength), range(start, start := start + settings.count)
        holdings = [range(place, place + 1) for place in group] if behaviour.identities == "own" else [group]
        sets += (_DataSet(name, behaviour, settings, places, group) for places in holdings if places)
    return sets


def _dealt(local: Local, task: Task, sets: Sequence[_DataSet]) -> list[_Source]:
    labels, given = task.labels(), [data.settings.records for data in sets]
    if local.records:
        usual = sum(local.records) // len(local.records)
    else:
        usual = max(1, (len(labels) - sum(filter(None, given))) // max(1, given.count(None)))
    sizes = [size or data.behaviour.holds(usual) for size, data in zip(given, sets, strict=True)]
    if local.size_skew and local.peers:
        honest = sizes[: local.peers]
        weights = honest * np.random.default_rng([local.seed, _SIZES]).lognormal(0, local.size_skew, local.peers)
        sizes[: local.peers] = (1 + (sum(honest) - local.peers) * weights / weights.sum()).astype(int).tolist()

    sole = {label for data in sets for label in data.settings.sole_classes}
    if sole and (absent := sole if labels.dtype.kind == "f" else sole - set(np.unique(labels).tolist())):
        raise BadInput(f"[local] sole_classes names {min(absent)}, and the task has no such class.")
    hands = []
    for data, size in zip(sets, sizes, strict=True):
        needed = size if data.behaviour.trainings or not local.records else 0  # A free rider needs only a size.
        hands.append(Hand(needed, alpha_of(data.settings.split), sorted(sole - set(data.settings.sole_classes))))
        if size > len(labels):
            raise BadInput(f"[local] asks for {size:,} records for one peer, and the task has {len(labels):,}.")
    shards = zip(deal_hands(labels, hands, local.seed), sizes, strict=True)
    return [(partial(task.train, rows if len(rows) else np.arange(size)), None, size) for rows, size in shards]


def _copied(local: Local, sites: Sequence[Loader], sets: Sequence[_DataSet]) -> list[_Source]:
    """Honest peers get their sites, and further peers a copy of each site in turn. Colluders share one."""
    if local.peers != len(sites):
        raise BadInput(f"[local] peers is {local.peers}, and the task has data for {len(sites)}.")
    if local.size_skew or any(data.settings.split != "iid" or data.settings.sole_classes for data in sets):
        raise BadInput("[local] split, size_skew and sole_classes are for built-in tasks. These peers have own data.")
    loaders: list[_Source] = []
    for data in sets:
        site = (data.group if data.behaviour.colludes else data.places)[0] % len(sites)
        load = partial(_cut, sites[site], data, [local.seed, _ROWS, site])
        loaders.append((load, site if data.behaviour.trainings else None, None))
    return loaders


def _cut(load: Loader, data: _DataSet, seed: list[int]) -> Records:
    held = size_of(records := load())
    if (size := data.settings.records or data.behaviour.holds(held)) > held:
        raise BadInput(f"[local] asks for {size:,} records for peer {data.places[0] + 1}, which has {held:,}.")
    return sample(records, size, seed)


def sample(records: Records, size: int, seed: Sequence[int]) -> Records:
    """So many of the records, or people. A smaller sample with the same seed lies within a larger one."""
    if size == (held := size_of(records)):
        return records
    return _only(records, torch.from_numpy(np.random.default_rng(seed).permutation(held)[:size]))


def _only(records: Records, units: torch.Tensor) -> Records:
    """The records at these places, or all those of the people at these places."""
    if records.people is None:
        return records.take(units)
    return records.take(torch.isin(records.people, records.people.unique()[units]).nonzero().flatten())


def _mislabelled(load: Loader, labels: Callable[[], Labels], share: float, seed: list[int]) -> Records:
    records = load()
    return replace(records, y=labels().blurred(records.y, share, np.random.default_rng(seed)))


def _part(load: Loader, part: int, parts: int) -> Records:
    if (held := size_of(records := load())) < parts:
        raise BadInput(f"[local] behaviours.split shares {held} records among {parts} peers. Use fewer peers.")
    return _only(records, torch.arange(part, held, parts))


def _costs(local: Local, data: _DataSet, place: int) -> tuple[float, float]:
    """Honest peers lie along the ranges of [local]. Further ones lie along their own, or in the middle of those."""
    honest, costs = place < local.peers, []
    among = range(local.peers) if honest else data.group
    drawn = np.random.default_rng([local.seed, _COSTS, place]).random()
    position = drawn if local.costs == "drawn" else (among.index(place) + 0.5) / len(among)
    for own, usual in (data.settings.round_cost, local.round_cost), (data.settings.record_cost, local.record_cost):
        ends = own or (usual if data.behaviour.trainings else [0.0])
        costs.append(ends[0] + (position if honest or own else 0.5) * (ends[-1] - ends[0]))
    return costs[0], costs[1]

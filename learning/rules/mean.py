"""FedAvg (McMahan et al., 2017): the mean of the updates by number of records, with no defence."""

from collections.abc import Mapping, Sequence

from ..agreement import Agreement
from ..state import Model, Standing, Update
from .rule import Step, average


def combine(
    base: Model,
    updates: Sequence[Update],
    clipped: Sequence[Update],
    standings: Mapping[str, Standing],
    agree: Agreement,
) -> Step:
    return average(base, updates, [update.records for update in updates])

"""The owner's validation set, as aggregators use it."""

from torch import Tensor

from .metrics import columns
from .records import Records
from .weights import Network


class Validation:
    def __init__(self, network: Network, records: Records) -> None:
        self.network = network
        self.x, self.y = records.x, records.y

    def logits(self, weights: Tensor) -> Tensor:
        """A model's outputs in float64, with a row for each class."""
        return columns(self.network.outputs(weights, self.x), self.y)

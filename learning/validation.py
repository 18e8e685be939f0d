"""The owner's validation set, as aggregators use it."""

from torch import Tensor

from .tasks import Records
from .weights import Network


class Validation:
    def __init__(self, network: Network, records: Records) -> None:
        self.network = network
        self.x, self.y = records

    def logits(self, weights: Tensor) -> Tensor:
        """A model's outputs in float64, with a row for each class."""
        return self.network.outputs(weights, self.x).T.contiguous().double()

    def accuracy(self, logits: Tensor) -> tuple[float, float]:
        """The share of labels predicted, and the share so close to a tie that another machine may differ."""
        top = logits.topk(2, dim=0)
        close = top.values[0] - top.values[1] <= 1e-3 * top.values.abs().mean()
        return float((top.indices[0] == self.y).double().mean()), float(close.double().mean())

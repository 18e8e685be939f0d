"""The owner's validation set, as aggregators use it."""

from torch import Tensor

from .metrics import columns
from .records import Records
from .weights import Network


class Validation:
    def __init__(self, network: Network, records: Records) -> None:
        self.network = network
        self.x, self.y = records.x, records.y
        self._width = 0

    def logits(self, weights: Tensor) -> Tensor:
        """A model's outputs in float64, with a row for each class."""
        outputs = self.network.outputs(weights, self.x)
        self._width = outputs[0].numel()  # A single logit stands for two classes, the first of them at 0.
        return columns(outputs, self.y)

    def pull_back(self, weights: Tensor, slopes: Tensor) -> Tensor:
        """The gradient in the weights of a function whose gradient in `logits` is `slopes`."""
        return self.network.pull_back(weights, self.x, slopes[-self._width :].T.float())

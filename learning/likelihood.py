"""The validation likelihood as a function of class priors and a few arrays of outputs.

Arrays here are float64 with a row for each class or predicted number, since sums over a few long rows are fast.
"""

from typing import NamedTuple

import torch
from torch import Tensor

RIDGE = 1e-3  # Gives the fit one finite optimum, even when a class is absent or the labels are separable.
GRAIN = 1e-4  # Of the outputs' size. Their last bits differ between machines, so a change this small counts for little.


class Test(NamedTuple):
    statistic: float
    """Rao's score statistic: how surely a change of outputs predicts the labels beyond what a fit does."""
    damage: float
    """What the unexplained part of the change adds to the loss at the first feature's slope, as a share of it."""


class Fit:
    """The mix of some arrays of outputs and of a constant for each row that predicts the labels best.

    The loss is cross-entropy for classes, and for numbers the squared error as a share of their variance.
    """

    def __init__(self, features: Tensor, y: Tensor, *, constants_only: bool = False) -> None:
        count, rows, _ = features.shape
        self._family = _Numbers(y) if y.is_floating_point() else _Classes(y, rows)
        centred = self.plain(features)
        sizes = centred.square().mean((1, 2)).sqrt()
        self._grain = GRAIN * float(features[0].abs().mean())
        # The floor and the stiffer ridge keep rounding errors from becoming a feature.
        self._scales = sizes + 1e-3 * sizes[:1] + 1e-4 * features.abs().mean() + 1e-12
        self._ridge = torch.cat([len(y) * (self._grain / 5 / self._scales) ** 2, torch.zeros(rows)]).clamp(min=RIDGE)
        self._features = centred / self._scales[:, None, None] * (not constants_only)
        self.unit = float(sizes[0]) + 1e-30 if y.is_floating_point() else 1.0
        """What floors are measured in: nats, or the spread of the first feature, so that no result has a unit."""
        self._mix = torch.zeros(count + rows, dtype=torch.float64)
        cost = self._move(self._mix)
        for _ in range(100):  # Damped Newton steps.
            start, slope = self._mix, self._measure()
            step = torch.linalg.solve(self._curve, slope)
            if slope @ step < 1e-6:
                break
            while (lower := self._move(start + step)) > cost:
                step /= 2
            cost = lower

    @property
    def slopes(self) -> Tensor:
        """What each feature is multiplied by."""
        return self._mix[: len(self._scales)] / self._scales

    def plain(self, outputs: Tensor) -> Tensor:
        """Outputs without what tells no two records apart."""
        return self._family.plain(outputs - outputs.mean(-1, keepdim=True))

    def test(self, change: Tensor) -> Test:
        centred = self._family.centre(change, self._p)
        weighted = centred * self._p
        shared = torch.cat([self._centred.flatten(1) @ weighted.flatten(), weighted.sum(1)])
        whole, gain = weighted.flatten() @ centred.flatten(), change.flatten() @ self.residual.flatten()
        rest = whole - shared @ torch.linalg.solve(self._curve, shared)
        slope, total = self.slopes[0], self._family.LOG_LOSS * self.loss * len(self.losses)
        # The floors keep a change that the fit explains, a perfect fit, or no change at all, from dividing by rounding.
        noise = max(self._family.noise(self.loss), float(self._grain * slope) ** 2)
        least = max(1e-3 * self.unit**2, float(self._grain * self.residual.norm()) ** 2)
        spread = (rest + 0.02 * whole) * noise + least
        return Test(float(gain / spread.sqrt()), float((slope * slope * rest / 2 - slope * gain) / (total + 1)))

    def _outputs(self, mix: Tensor) -> Tensor:
        return torch.tensordot(mix[: len(self._scales)], self._features, 1) + mix[len(self._scales) :, None]

    def _move(self, mix: Tensor) -> float:
        """Go to a mix, and return its penalised cost."""
        self._mix = mix
        self._at, self.losses = self._family.judge(self._outputs(mix))
        self.loss = float(self.losses.mean())
        return self._family.LOG_LOSS * self.loss * len(self.losses) + float(self._ridge @ mix.square()) / 2

    def _measure(self) -> Tensor:
        """Note the curvature of the penalised log-likelihood at the current mix, and return its slope."""
        self._p, self.residual, priors = self._family.bend(self._at)
        self._centred = self._family.centre(self._features, self._p)
        weighted = self._centred * self._p
        across = weighted.sum(2)
        top = torch.cat([weighted.flatten(1) @ self._centred.flatten(1).T, across], 1)
        self._curve = torch.cat([top, torch.cat([across.T, priors], 1)]) + self._ridge.diag()
        slope = torch.cat([self._features.flatten(1) @ self.residual.flatten(), self.residual.sum(1)])
        return slope - self._ridge * self._mix


class _Classes:
    LOG_LOSS = 1.0
    """The negative log-likelihood in one unit of loss."""

    def __init__(self, y: Tensor, classes: int) -> None:
        self._y, self._labels = y, torch.nn.functional.one_hot(y, classes).T.contiguous()

    def judge(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """What `bend` needs, and each record's loss."""
        log_p = outputs.log_softmax(0)
        return log_p, -log_p.gather(0, self._y[None])[0]

    def bend(self, log_p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each output's weight in the curvature, its residual, and the curvature in the constants."""
        p = log_p.exp()
        return p, self._labels - p, p.sum(1).diag() - p @ p.T

    def centre(self, change: Tensor, p: Tensor) -> Tensor:
        return change - (change * p).sum(-2, keepdim=True)

    def plain(self, outputs: Tensor) -> Tensor:
        return outputs - outputs.mean(-2, keepdim=True)

    def noise(self, loss: float) -> float:
        return 1.0


class _Numbers:
    LOG_LOSS = 0.5

    def __init__(self, y: Tensor) -> None:
        rows = y.reshape(len(y), -1).T.double()
        rows = rows - rows.mean(1, keepdim=True)
        self._y = rows / rows.square().sum(0).mean().sqrt().clamp(min=1e-30)

    def judge(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        residual = self._y - outputs
        return residual, residual.square().sum(0)

    def bend(self, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return torch.ones_like(residual), residual, residual.shape[1] * torch.eye(len(residual)).double()

    def centre(self, change: Tensor, p: Tensor) -> Tensor:
        return change

    def plain(self, outputs: Tensor) -> Tensor:
        return outputs

    def noise(self, loss: float) -> float:
        return loss / len(self._y)


def calibrate(outputs: Tensor, y: Tensor) -> Fit:
    """One model at its best positive temperature and class priors, or scale and offset.

    DP models are overconfident. Plain cross-entropy would pay a peer for making them timid, as wrong labels do best.
    """
    fit = Fit(outputs[None], y)
    return fit if fit.slopes[0] >= 0 else Fit(outputs[None], y, constants_only=True)

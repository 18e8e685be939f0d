"""The validation likelihood as a function of class priors and a few arrays of logits.

Arrays here are float64 with a row for each class, since sums over a few long rows are fast.
"""

import torch
from torch import Tensor

RIDGE = 1e-3  # Gives the fit one finite optimum, even when a class is absent or the labels are separable.


class Fit:
    """The mix of some arrays of logits and of class priors that predicts the labels best, by damped Newton steps."""

    def __init__(self, features: Tensor, y: Tensor) -> None:
        count, classes, _ = features.shape
        centred = features - features.mean(1, keepdim=True)
        sizes = centred.square().mean((1, 2)).sqrt()
        self._scales = sizes + 1e-3 * sizes[:1] + 1e-12  # The floor keeps rounding errors from becoming a feature.
        self._features = centred / self._scales[:, None, None]
        self._y = y
        self._labels = torch.nn.functional.one_hot(y, classes).T.contiguous()
        self._mix = torch.zeros(count + classes, dtype=torch.float64)
        cost = self._move(self._mix)
        for _ in range(100):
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

    @property
    def gradient(self) -> Tensor:
        """Of the mean loss, in the first feature."""
        return -self.slopes[0] * self._residual / len(self._y)

    @property
    def _priors(self) -> Tensor:
        return self._mix[len(self._scales) :, None]

    def score(self, change: Tensor) -> float:
        """Rao's score statistic: how surely a change of logits predicts the labels beyond what this fit does."""
        centred = change - (change * self._p).sum(0)
        weighted = centred * self._p
        shared = torch.cat([self._centred.flatten(1) @ weighted.flatten(), weighted.sum(1)])
        whole = weighted.flatten() @ centred.flatten()
        # The floors keep a change that the fit explains, or no change at all, from dividing by almost nothing.
        spread = whole - shared @ torch.linalg.solve(self._curve, shared) + 0.02 * whole + 1e-3
        return float(change.flatten() @ self._residual.flatten() / spread.sqrt())

    def _move(self, mix: Tensor) -> float:
        """Go to a mix, and return its penalised cost."""
        self._mix = mix
        logits = torch.tensordot(mix[: len(self._scales)], self._features, 1) + self._priors
        self._log_p = logits.log_softmax(0)
        self.losses = -self._log_p.gather(0, self._y[None])[0]
        self.loss = float(self.losses.mean())
        return self.loss * len(self._y) + RIDGE / 2 * float(mix @ mix)

    def _measure(self) -> Tensor:
        """Note the curvature of the penalised log-likelihood at the current mix, and return its slope."""
        p = self._p = self._log_p.exp()
        self._residual = self._labels - p
        self._centred = self._features - (self._features * p).sum(1, keepdim=True)
        weighted = self._centred * p
        across = weighted.sum(2)
        top = torch.cat([weighted.flatten(1) @ self._centred.flatten(1).T, across], 1)
        bottom = torch.cat([across.T, p.sum(1).diag() - p @ p.T], 1)
        self._curve = torch.cat([top, bottom]) + RIDGE * torch.eye(len(self._mix))
        slope = torch.cat([self._features.flatten(1) @ self._residual.flatten(), self._residual.sum(1)])
        return slope - RIDGE * self._mix


def calibrate(logits: Tensor, y: Tensor) -> Fit:
    """One model at its best positive temperature and class priors.

    DP models are overconfident. Plain cross-entropy would pay a peer for making them timid, as wrong labels do best.
    """
    fit = Fit(logits[None], y)
    return fit if fit.slopes[0] >= 0 else Fit(torch.zeros_like(logits)[None], y)

"""Epsilon for Poisson-sampled Gaussian steps, by numerical composition of the privacy loss.

The method is the PRV accountant (Gopi, Lee and Wutschitz, 2021), on the pessimistic grid of "Connect the Dots"
(Doroshenko et al., 2022). Every approximation errs upwards. The libraries that do this take seconds to import.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from ..common.errors import BadInput

MIN_NOISE, MAX_NOISE = 0.05, 1e6
_SIGMAS = 9  # Noise beyond this counts as an infinite loss.
_MAX_CELLS = 2**20
_NOISE_RATIO = 1.0005  # Between neighbouring multipliers that `calibrate` can choose.


def _require(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise BadInput(f"The privacy accountant needs {name} from {low:g} to {high:g}, and got {value:g}.")


@dataclass(frozen=True)
class Mechanism:
    """One step of DP-SGD: each record is sampled with chance `rate`, and the noise is `noise` times the clip norm."""

    noise: float
    rate: float

    def __post_init__(self) -> None:
        _require("a noise multiplier", self.noise, MIN_NOISE, MAX_NOISE)
        _require("a sampling rate", self.rate, 1e-6, 1)


def epsilon(steps: Mapping[Mechanism, int], delta: float) -> float:
    """An upper bound on epsilon for all these steps together, when one record is added or removed."""
    _require("a delta", delta, 1e-12, 0.5)
    for count in steps.values():
        _require("a number of steps", count, 0, 1e7)
    taken = frozenset((mechanism, count) for mechanism, count in steps.items() if count)
    return max(_one_way(taken, delta, sign) for sign in (1, -1)) if taken else 0.0


@lru_cache(maxsize=1024)
def calibrate(epsilon: float, delta: float, rate: float, steps: int) -> Mechanism:
    """The least noise, from MIN_NOISE up, that keeps `steps` steps within `epsilon`."""
    return _least_noise(epsilon, delta, rate, steps)


def _least_noise(target: float, delta: float, rate: float, steps: int) -> Mechanism:
    """Log epsilon is nearly a line in log noise, so secants find the rung in a few tries. Halving takes over if not."""

    def rung(index: int) -> Mechanism:
        return Mechanism(MIN_NOISE * _NOISE_RATIO**index, rate)

    _require("an epsilon", target, 1e-3, 1e3)
    _require("a number of steps", steps, 1, 1e7)
    _require("a delta", delta, 1e-12, 0.5)
    spread = rung(0).rate * math.sqrt(-1.5 * steps * math.log(delta)) / target
    guess = math.log(math.hypot(0.6, spread) / MIN_NOISE, _NOISE_RATIO)
    rungs, slope, last = int(math.log(MAX_NOISE / MIN_NOISE, _NOISE_RATIO)), -1.5 * math.log(_NOISE_RATIO), None
    too_low, enough, tries = -1, rungs, 0
    while enough - too_low > 1:
        index = min(max(math.ceil(guess), too_low + 1), enough - 1) if tries < 10 else (too_low + enough) // 2
        found, tries = epsilon({rung(index): steps}, delta), tries + 1
        too_low, enough = (too_low, index) if found <= target else (index, enough)
        excess = math.log(max(found / target, 1e-3))
        if last and (secant := (excess - last[1]) / (index - last[0])) < 0:
            slope = secant
        guess, last = index - excess / slope, (index, excess)
    if enough == rungs:
        raise BadInput(f"No noise keeps {steps} steps within epsilon {target:g}. Raise epsilon or take fewer steps.")
    return rung(enough)


def _loss_range(mechanism: Mechanism) -> tuple[float, float]:
    """The least and the greatest loss of one step, as log(density with the record / density without)."""
    reach = _SIGMAS / mechanism.noise + 0.5 / mechanism.noise**2
    return math.log(1 - mechanism.rate + mechanism.rate * math.exp(-reach)), math.log1p(
        mechanism.rate * math.expm1(reach)
    )


def _normal_masses(edges: np.ndarray) -> np.ndarray:
    """The standard normal's mass below, between and above the edges, precise in both tails."""
    edges = np.concatenate([[-np.inf], edges, [np.inf]])
    tails = torch.special.erfc(torch.from_numpy(np.abs(edges) / math.sqrt(2))).numpy() / 2
    return np.diff(np.where(edges > 0, -tails, tails)) + np.diff(edges > 0)


class _Loss:
    """One step's privacy loss on multiples of `spacing`. `sign` is 1 for removing a record and -1 for adding one."""

    def __init__(self, mechanism: Mechanism, sign: int, spacing: float) -> None:
        noise, rate, (low, high) = mechanism.noise, mechanism.rate, _loss_range(mechanism)
        cells = np.arange(math.floor(low / spacing), math.ceil(high / spacing) + 1)
        odds = np.log((-np.expm1(np.log1p(-rate) - cells * spacing)).clip(0) / rate) + cells * spacing
        without = _normal_masses(noise * odds + 0.5 / noise)
        with_record = (1 - rate) * without + rate * _normal_masses(noise * odds - 0.5 / noise)
        p, q = (mass[::sign] for mass in (with_record, without)[::sign])
        self.cells = sign * cells[::sign]
        self.values = self.cells * spacing
        # The mass between two grid points is shared between them so that it stays the same under both p and q.
        up = ((p[1:-1] - q[1:-1] * np.exp(self.values[:-1])) / -math.expm1(-spacing)).clip(0, p[1:-1].clip(0))
        self.log_mass = np.log((np.append(p[1:-1] - up, 0) + np.append(p[0], up)).clip(0))
        self.infinite = p[-1]

    def cumulant(self, orders: np.ndarray) -> np.ndarray:
        """log E exp(order * loss), for each order."""
        terms = self.log_mass + orders[:, None] * self.values
        peak = terms.max(1)
        return peak + np.log(np.exp((terms - peak[:, None]).clip(-100)).sum(1))


_loss = lru_cache(maxsize=4)(_Loss)  # From round to round, only the number of steps changes.


def _window(steps: Mapping[Mechanism, int], delta: float, sign: int) -> tuple[float, float, float, float]:
    """From Chernoff bounds on a coarse grid: the ends of the total loss, a tilt, and the order that bounds the top."""
    coarse = [(_loss(m, sign, np.ptp(_loss_range(m)) / 500), count) for m, count in steps.items()]
    scale = math.sqrt(sum(count * np.exp(loss.log_mass) @ loss.values**2 for loss, count in coarse))
    orders = np.geomspace(1e-5, 1e2, 48) / scale
    above, below = (np.sum([n * loss.cumulant(side * orders) for loss, n in coarse], 0) for side in (1, -1))
    tilt = orders[((above - math.log(delta)) / orders).argmin()] / 2
    slack = math.log(delta * 1e-6)
    bottom = ((slack - below) / orders).max()
    steep = orders > tilt
    tops = (above[steep] - slack - tilt * bottom) / (orders[steep] - tilt)  # Tilting magnifies what wraps around.
    return bottom, tops.min(), float(tilt), float(orders[steep][tops.argmin()])


@lru_cache(maxsize=4096)
@np.errstate(divide="ignore")
def _one_way(taken: frozenset[tuple[Mechanism, int]], delta: float, sign: int) -> float:
    steps, total = dict(taken), sum(count for _, count in taken)
    bottom, top, tilt, order = _window(steps, delta, sign)
    step_spread = math.sqrt(sum(count * m.rate**2 * math.expm1(m.noise**-2) for m, count in taken) / total)
    finest = max(top - bottom, *(np.ptp(_loss_range(m)) for m in steps)) / _MAX_CELLS
    spacing = 2.0 ** math.ceil(math.log2(max(finest, min(step_spread / 32, 2**-8))))
    first, size = math.floor(bottom / spacing), 2 ** math.ceil(math.log2((top - bottom) / spacing + 2))
    values = (first + np.arange(size)) * spacing

    # Tilting by exp(tilt * loss) lifts the tail that decides delta clear of the transform's rounding errors.
    spectrum, cumulants, infinite = np.ones(size // 2 + 1, complex), np.zeros(2), 0.0
    for mechanism, count in taken:
        loss = _loss(mechanism, sign, spacing)
        own = loss.cumulant(np.array([tilt, order]))
        tilted = np.exp(loss.log_mass + tilt * loss.values - own[0])
        one = np.fft.rfft(np.bincount(loss.cells % size, tilted, size))
        spectrum *= np.power(one, count, np.zeros_like(one), where=np.abs(one) > 1e-300 ** (1 / count))
        cumulants += count * own
        infinite += count * loss.infinite
    rounding = 1e-15 * (total + 4) * np.abs(spectrum).mean()
    composed = np.roll(np.fft.irfft(spectrum), -first).clip(0) + rounding
    mass = np.exp((np.log(composed) + cumulants[0] - tilt * values).clip(-700, 0))
    beyond = math.exp(min(0, cumulants[1] - order * values[-1]))
    return max(0.0, float(values[0]) + _solve(mass, spacing, delta - infinite - beyond))


def _solve(mass: np.ndarray, spacing: float, delta: float) -> float:
    """The least e >= 0 with E max(0, 1 - exp(e - loss)) <= delta, for a loss of 0, spacing, 2 spacing, and so on."""
    if not delta > 0:
        raise BadInput("The privacy accountant cannot bound so many steps at so small a delta. Raise delta.")
    gain = -np.expm1(-spacing * np.arange(len(mass)))

    def excess(cell: int) -> float:
        return float(np.einsum("i,i", mass[cell:], gain[: len(mass) - cell])) - delta

    cell = bisect_left(range(len(mass)), True, key=lambda cell: excess(cell) <= 0)
    if cell == 0:
        return 0.0
    before, after = excess(cell - 1), excess(cell)  # Between grid points, delta is linear in exp(e).
    return (cell - 1) * spacing + math.log1p(math.expm1(spacing) * before / (before - after))

"""Sixteen roadside sensors learn to forecast the next hour's traffic, with an LSTM and attention.

The data is generated: rush hours, quieter weekends, drifting demand and counting noise. Counts are in thousands.
"""

from pathlib import Path

import numpy as np
import torch
from compare import Example, main
from torch import Tensor, nn

import fedledger

DAYS = [3, 4, 4, 5, 5, 6, 6, 7, 7, 8, 9, 10, 11, 12, 13, 14]  # For how long each sensor has counted.
HOURS = 8  # What a forecast looks back on.
WIDTH = 12


class Forecaster(nn.Module):
    """The last count times a factor: the usual one for that hour, corrected by attention over an LSTM's states."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.query = nn.LSTM(4, WIDTH, batch_first=True), nn.Linear(WIDTH, WIDTH, bias=False)
        self.usual, self.correction = nn.Embedding(48, 1), nn.Linear(WIDTH, 1, bias=False)
        for layer in self.usual, self.correction:
            nn.init.zeros_(layer.weight)  # It starts by repeating the last count.

    def forward(self, x: Tensor) -> Tensor:
        log_count, hour, weekend = x.unbind(2)
        angle = 2 * torch.pi * hour / 24
        states, _ = self.lstm(torch.stack([log_count, angle.sin(), angle.cos(), weekend], 2))
        attention = (states * self.query(states[:, -1:])).sum(2, keepdim=True).softmax(1)
        usual = self.usual((hour + 24 * weekend)[:, -1].long())
        return torch.exp(log_count[:, -1:] + 2 * usual + self.correction((attention * states).sum(1)))


def windows(random: np.random.Generator, road: np.ndarray, days: int) -> tuple[Tensor, Tensor]:
    """Each hour's count, with the counts and the calendar of the hours before it."""
    size, morning, evening = road
    time = 24 * random.integers(7) + np.arange(24 * days)
    hour, weekend = time % 24, time // 24 % 7 >= 5
    early, noon, late = (np.exp(-(((hour - peak) / width) ** 2)) for peak, width in ((8, 2), (14, 6), (17.5, 2.5)))
    usual = size * (0.1 + np.where(weekend, 0.9 * noon, 0.6 * noon + morning * early + evening * late))
    drift = np.convolve(random.normal(0, 0.05, len(time)), 0.9 ** np.arange(24))[: len(time)]
    count = random.poisson(1000 * usual * np.exp(drift)) / 1000
    x = torch.tensor(np.stack([np.log(count), hour, weekend], 1), dtype=torch.float32)
    return x[:-1].unfold(0, HOURS, 1).mT.contiguous(), torch.tensor(count[HOURS:, None], dtype=torch.float32)


def make(folder: Path, seed: int) -> Example:
    random = np.random.default_rng(seed)
    roads = random.uniform([0.7, 0.6, 0.5], [1.4, 1.1, 0.9], (len(DAYS), 3))
    peers = [folder / f"sensor-{number}.pt" for number, _ in enumerate(DAYS, 1)]
    for path, road, days in zip(peers, roads, DAYS, strict=True):
        torch.save(windows(random, road, days), path)
    validation, test = folder / "validation.pt", folder / "test.pt"
    for path, days in (validation, 2), (test, 14):  # Other days, on every road.
        x, y = zip(*(windows(random, road, days) for road in roads), strict=True)
        torch.save((torch.cat(x), torch.cat(y)), path)

    task = fedledger.Task(
        model=lambda: nn.Sequential(Forecaster()),
        data=lambda site: torch.load(site.path),
        validation=lambda: torch.load(validation),
        test=lambda: torch.load(test),
        loss=nn.MSELoss(),
    )
    private = {"rounds": 15, "steps": 4, "batch": 512, "lr": 4.0, "clip": 0.15, "schedule": "cosine"}
    plain = {"rounds": 20, "steps": 8, "batch": 64, "lr": 0.02, "optimiser": "adam", "schedule": "cosine"}
    return Example(task, peers, validation, test, ["mae", "rmse"], private, plain)


if __name__ == "__main__":
    main(make)

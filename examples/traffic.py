"""Sixteen roadside sensors learn to forecast the next hour's traffic, with an LSTM and attention.

The data is generated: rush hours, quieter weekends, drifting demand and counting noise, in thousands of vehicles an hour.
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


class Summary(nn.Module):
    """An LSTM's last state, beside the mean of all its states by how well they match that one."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.query = nn.LSTM(4, WIDTH, batch_first=True), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.lstm(x)
        attention = (states * self.query(states[:, -1:])).sum(2, keepdim=True).softmax(1)
        return torch.cat([states[:, -1], (attention * states).sum(1), x[:, -1]], 1)


def windows(random: np.random.Generator, road: np.ndarray, days: int) -> tuple[Tensor, Tensor]:
    """Each hour's count, with the counts and the calendar of the hours before it."""
    size, morning, evening = road
    time = 24 * random.integers(7) + np.arange(24 * days)
    hour, weekend = time % 24, time // 24 % 7 >= 5
    early, noon, late = (np.exp(-(((hour - peak) / width) ** 2)) for peak, width in ((8, 2), (14, 6), (17.5, 2.5)))
    usual = size * (0.1 + np.where(weekend, 0.9 * noon, 0.6 * noon + morning * early + evening * late))
    drift = np.convolve(random.normal(0, 0.05, len(time)), 0.9 ** np.arange(24))[: len(time)]
    count = random.poisson(1000 * usual * np.exp(drift)) / 1000
    angle = 2 * np.pi * hour / 24
    # Fixed constants scale the counts. A sensor's own mean would be outside the privacy guarantee.
    x = torch.tensor(np.stack([2 * (count - 0.7), np.sin(angle), np.cos(angle), weekend], 1), dtype=torch.float32)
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
        model=lambda: nn.Sequential(Summary(), nn.Linear(2 * WIDTH + 4, 1)),
        data=lambda site: torch.load(site.path),
        validation=lambda: torch.load(validation),
        test=lambda: torch.load(test),
        loss=nn.MSELoss(),
    )
    private = {"rounds": 15, "steps": 4, "batch": 128, "lr": 1.0, "clip": 0.5, "schedule": "cosine"}
    plain = {"rounds": 40, "steps": 8, "batch": 64, "lr": 0.04, "optimiser": "adam", "schedule": "cosine"}
    return Example(task, peers, validation, test, ["mae", "rmse"], private, plain)


if __name__ == "__main__":
    main(make)

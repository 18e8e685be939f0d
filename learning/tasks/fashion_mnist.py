"""Fashion-MNIST: 70,000 article images that Zalando Research labelled (Xiao, Rasul and Vollgraf, 2017)."""

import gzip
import hashlib
import urllib.request
import zlib
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor, nn

from ...common.errors import FedledgerError
from ...common.files import write
from .histograms import SIZE, Whitening, histograms
from .task import Images, Records, linear, mlp, pixels

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
MAKERS = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
MAX_BYTES = 50_000_000
SHA256 = {  # Of the unpacked files, since Debian packs them anew.
    "train-images-idx3": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
HELD_OUT = 2000


class FashionMnist(Images):
    def __init__(self, model: str) -> None:
        self._model = model

    def model(self) -> nn.Module:
        if self._model == "histograms":
            return linear(SIZE, 10)
        if self._model != "cnn":
            return (linear if self._model == "linear" else mlp)(784, 10)
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
            *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
            *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
        ).to(memory_format=torch.channels_last)  # pyright: ignore[reportCallIssue]  # Faster on a CPU.

    def labels(self) -> np.ndarray:
        return _file("train-labels-idx1")[8:-HELD_OUT].astype(np.int64)

    def train(self, rows: np.ndarray) -> Records:
        return self._records("train", rows)

    def validation(self) -> Records:
        return self._records("train", np.arange(-HELD_OUT, 0))

    def test(self) -> Records:
        return self._records("t10k", np.arange(10_000))

    def encode(self, raw: np.ndarray) -> Tensor:
        images = pixels(raw, 28, 255).div_(255)
        return self._whiten(histograms(images)) if self._model == "histograms" else images.sub_(0.286).div_(0.353)

    @cached_property
    def _whiten(self) -> Whitening:
        return Whitening(histograms(pixels(_images("train")[-HELD_OUT:], 28, 255).div_(255)))

    def _records(self, part: str, rows: np.ndarray) -> Records:
        labels = _file(f"{part}-labels-idx1")[8:]
        return Records(self.encode(_images(part)[rows]), torch.from_numpy(labels[rows]).long())


def _images(part: str) -> np.ndarray:
    return _file(f"{part}-images-idx3")[16:].reshape(-1, 784)


def _file(name: str) -> np.ndarray:
    """One IDX file, unpacked once into the cache, where all processes share it."""
    path = user_cache_path("fedledger") / "fashion-mnist" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, _fetch(name))
    return np.asarray(np.memmap(path, np.uint8, "r"))


def _fetch(name: str) -> bytes:
    source = f"{DEBIAN.as_uri() if DEBIAN.is_dir() else MAKERS}/{name}-ubyte.gz"
    try:
        with urllib.request.urlopen(source, timeout=30) as response:
            data = gzip.GzipFile(fileobj=response).read(MAX_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        hint = "On Debian or Ubuntu, `sudo apt-get install dataset-fashion-mnist` avoids the download."
        raise FedledgerError(f"cannot read Fashion-MNIST from {source}: {error}. {hint}") from None
    if hashlib.sha256(data).hexdigest() != SHA256[name]:
        raise FedledgerError(f"{source} does not have the checksum of Fashion-MNIST.")
    return data

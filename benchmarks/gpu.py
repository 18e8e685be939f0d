"""Times a round of training on a GPU: mixed precision against float32, and DP against each of Opacus's modes.

python benchmarks/gpu.py [MODEL]...
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fedledger.learning.recipe import Recipe
from fedledger.learning.records import Records
from fedledger.learning.tasks.fashion_mnist import FashionMnist
from fedledger.learning.weights import Network
from fedledger.node.trainer import Trainer
from fedledger.planfile import make_plan
from fedledger.privacy.randomness import Randomness

STEPS, REPEATS, BATCHES, LR = 20, 3, 8, 0.01
Round = Callable[[], Tensor]


def wide_mlp() -> nn.Module:
    hidden = [part for _ in range(5) for part in (nn.Linear(2048, 2048), nn.ReLU())]
    return nn.Sequential(nn.Linear(784, 2048), nn.ReLU(), *hidden, nn.Linear(2048, 10))


def deep_cnn() -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.ReLU()]

    stages = [[*block(a, b), *block(b, b), nn.AvgPool2d(2)] for a, b in ((3, 64), (64, 128), (128, 256))]
    return nn.Sequential(*(part for stage in stages for part in stage), nn.Flatten(), nn.Linear(4096, 10))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix, self.out = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 1536)), nn.Linear(512, 512)
        self.mlp = nn.Sequential(nn.LayerNorm(512), nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))

    def forward(self, x: Tensor) -> Tensor:
        heads = nn.functional.scaled_dot_product_attention(*self.mix(x).unflatten(2, (3, 8, 64)).permute(2, 0, 3, 1, 4))
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Embedding(8000, 512), *(Block() for _ in range(6))), nn.Linear(512, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(x).mean(1))


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(32, 256, batch_first=True), nn.Linear(256, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0].mean(1))


MODELS: dict[str, tuple[Callable[[], nn.Module], int, Callable[[int], Tensor]]] = {
    "small-mlp": (FashionMnist("mlp").model, 512, lambda n: torch.randn(n, 1, 28, 28)),
    "small-cnn": (FashionMnist("cnn").model, 512, lambda n: torch.randn(n, 1, 28, 28)),
    "lstm": (Lstm, 256, lambda n: torch.randn(n, 24, 32)),
    "wide-mlp": (wide_mlp, 4096, lambda n: torch.randn(n, 784)),
    "deep-cnn": (deep_cnn, 512, lambda n: torch.randn(n, 3, 32, 32)),
    "transformer": (Transformer, 128, lambda n: torch.randint(8000, (n, 128))),
}


def ours(model: nn.Module, records: Records, batch: int, precision: str, mode: str) -> Round:
    training = {"rounds": 10, "steps": STEPS, "batch": batch, "lr": LR, "precision": precision}
    plan, network = make_plan({"training": training, "privacy": {"mode": mode}}), Network(model)
    return partial(Trainer(plan, network, Recipe(), records).train, 1, network.weights(), records, Randomness())


def opacus(model: nn.Module, records: Records, batch: int, precision: str, mode: str) -> Round:
    """The same round. Opacus keeps its fast default generator, and its data loader is left out."""
    for weight in model.parameters() if mode == "ew" else ():  # It cannot take channels last.
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    network = Network(ModuleValidator.fix(model))
    base, device, criterion = network.weights(), network.place(), nn.CrossEntropyLoss()
    private: Any = PrivacyEngine().make_private(
        module=network.module,
        optimizer=torch.optim.SGD(network.module.parameters(), LR),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(records.y), batch),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    wrapped, optimiser, *rest = private
    loss = rest[0] if mode == "ghost" else criterion

    def train() -> Tensor:
        network.load(base)
        x, y = records.x.to(device), records.y.to(device)
        for _ in range(STEPS):
            rows = (torch.rand(len(y)) < 1 / BATCHES).nonzero().flatten().to(device)
            with torch.autocast("cuda", torch.bfloat16, enabled=precision == "mixed"):
                value = loss(wrapped(x[rows]), y[rows])
            value.backward()
            optimiser.step()
            optimiser.zero_grad()
        return network.weights().sub_(base)

    return train


def step_ms(train: Round) -> float:
    """The median round's, after a first that warms up. A round ends with its update on the CPU."""
    times = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        train()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[1:]) / STEPS


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: milliseconds a step, float32 and mixed")
    ways = [(ours, "off"), (ours, "record"), *((opacus, mode) for mode in ("hooks", "ghost", "ew", "functorch"))]
    for name in names:
        make, batch, inputs = MODELS[name]
        records = Records(inputs(BATCHES * batch), torch.randint(10, (BATCHES * batch,)))
        print(f"{name}: {Network(make()).size:,} weights, batch {batch}")
        for system, mode in ways:
            cells = []
            for precision in ("float32", "mixed"):
                try:
                    cells.append(f"{step_ms(system(make(), records, batch, precision, mode)):.2f}")
                except Exception as error:
                    if system is ours:
                        raise
                    cells.append(type(error).__name__)
                torch.cuda.empty_cache()
            print(f"  {system.__name__:6} {mode:9}", *(f"{cell:>20}" for cell in cells), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(MODELS))

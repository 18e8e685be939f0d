"""Seven factories with different cameras learn to find defects, on a frozen ResNet from Hugging Face.

The images are generated: brushed metal, three in ten with a scratch, a pit or a stain. At the last site, good and
defective parts are labelled the wrong way round, and nobody tells the federation.
"""

from pathlib import Path

import numpy as np
import torch
from compare import Example, main
from resnet import pretrained
from scipy.ndimage import gaussian_filter
from torch import Tensor, nn

import fedledger

SIDE = 32
IMAGES = [500, 400, 300, 200, 150, 100, 300]
VALIDATION, TEST = 40, 300  # From each camera.
# Gain for red, green and blue; blur in pixels; sensor noise.
CAMERAS = [
    ((1.0, 1.0, 1.0), 0.3, 0.01),
    ((1.2, 1.0, 0.7), 0.5, 0.02),
    ((0.7, 0.9, 1.2), 0.8, 0.01),
    ((0.6, 0.6, 0.6), 0.4, 0.03),
    ((1.3, 1.3, 1.3), 1.0, 0.02),
    ((0.8, 1.1, 0.8), 0.3, 0.04),
    ((1.1, 0.9, 1.0), 0.6, 0.02),
]
SHAPES = [(9, 0.8), (1.6, 1.6), (4.5, 3.5)]  # The length and width of a scratch, a pit and a stain.


def photograph(random: np.random.Generator, cameras: np.ndarray) -> tuple[Tensor, Tensor]:
    """One part through each of these cameras, and whether it has a defect."""
    images, defective = [], random.random(len(cameras)) < 0.3
    for camera, defect in zip(cameras, defective, strict=True):
        metal = 0.5 + gaussian_filter(random.normal(0, 0.15, (SIDE, SIDE)), (0.5, 4))
        if defect:
            length, width = random.choice(SHAPES)
            rows, columns = np.indices((SIDE, SIDE)) - random.uniform(4, SIDE - 4, (2, 1, 1))
            turned = (columns + 1j * rows) * np.exp(1j * random.uniform(0, np.pi))
            metal -= random.uniform(0.15, 0.4) * np.exp(-((turned.real / length) ** 2) - (turned.imag / width) ** 2)
        gain, blur, noise = CAMERAS[camera]
        images.append(random.normal(np.multiply.outer(gain, gaussian_filter(metal, blur)), noise))
    return (torch.tensor(np.array(images)).float().clamp(0, 1) - 0.45) / 0.225, torch.tensor(defective).long()


def network(reference: Tensor) -> nn.Module:
    """Only the last layer trains. Its inputs are scaled by reference images, which are public and no peer's."""
    scale, head = nn.BatchNorm1d(128, momentum=1), nn.Linear(128, 2)
    backbone = nn.Sequential(pretrained().eval(), nn.AdaptiveMaxPool2d(1), nn.Flatten(), scale).requires_grad_(False)
    backbone(reference)
    scale.weight.fill_(0.2)
    for weight in head.parameters():
        nn.init.zeros_(weight)  # A random start would pay peers for undoing it.
    return nn.Sequential(backbone, head).eval()


def make(folder: Path, seed: int) -> Example:
    random, every = np.random.default_rng(seed), np.arange(len(CAMERAS))
    peers = [folder / f"site-{camera + 1}.pt" for camera in every]
    for camera, path in enumerate(peers):
        x, y = photograph(random, np.full(IMAGES[camera], camera))
        torch.save((x, 1 - y if path == peers[-1] else y), path)
    validation, test = folder / "validation.pt", folder / "test.pt"
    torch.save(photograph(random, every.repeat(VALIDATION)), validation)
    torch.save(photograph(random, every.repeat(TEST)), test)

    task = fedledger.Task(
        model=network(photograph(random, every.repeat(20))[0]),
        data=lambda site: torch.load(site.path),
        validation=lambda: torch.load(validation),
        test=lambda: torch.load(test),
        loss=nn.CrossEntropyLoss(),
    )
    private = {"rounds": 15, "steps": 6, "batch": 512, "lr": 2.0}
    plain = {"rounds": 20, "steps": 10, "batch": 64, "lr": 2.0}
    return Example(task, peers, validation, test, ["f1", "auc"], private, plain, faulty=peers[-1])


if __name__ == "__main__":
    main(make)

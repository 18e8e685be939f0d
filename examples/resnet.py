"""The first half of ResNet-18 (He et al., 2016), with timm's ImageNet weights (Wightman et al., 2021; Apache-2.0)."""

from collections import OrderedDict

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, given: int, made: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(given, made, 3, stride, 1, bias=False), nn.BatchNorm2d(made)
        self.conv2, self.bn2 = nn.Conv2d(made, made, 3, 1, 1, bias=False), nn.BatchNorm2d(made)
        shortcut = [nn.Conv2d(given, made, 1, stride, bias=False), nn.BatchNorm2d(made)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.downsample(x) + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())))


def pretrained() -> nn.Module:
    """It gives 128 channels at an eighth of the image's size. Later layers know objects, and these know surfaces."""
    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        pool=nn.MaxPool2d(3, 2, 1),
        layer1=nn.Sequential(Block(64, 64), Block(64, 64)),
        layer2=nn.Sequential(Block(64, 128, 2), Block(128, 128)),
    )
    model, weights = nn.Sequential(layers), load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model

"""A model's weights as one flat vector, and as a safetensors file."""

import json
from collections.abc import Mapping

import safetensors
import safetensors.numpy
import torch
from torch import Tensor, nn

from ..common.files import Unreadable
from .records import Inputs, chunks

CHUNK = 500  # Records in one pass, which bounds the memory of its activations.


class WrongTensors(Unreadable):
    """A sound safetensors file whose names, shapes or types are not the model's."""


class Network:
    """A module through which any flat vector of its weights can be run, trained and stored."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._shapes = {name: list(weight.shape) for name, weight in module.named_parameters()}
        self._sizes = [weight.numel() for weight in module.parameters()]
        self.size = sum(self._sizes)
        self.max_file_bytes = 4 * self.size + self.size // 100 + 200 * len(self._sizes) + 4096
        """Room for the weights, the header and sealing."""

    def weights(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.module.parameters()])

    def load(self, weights: Tensor) -> None:
        for weight, part in zip(self.module.parameters(), weights.split(self._sizes), strict=True):
            weight.detach().copy_(part.view(weight.shape))

    @torch.no_grad()
    def outputs(self, weights: Tensor, x: Inputs) -> Tensor:
        """The logits, one row for each record. They are finite whatever the weights."""
        self.load(weights)
        self.module.eval()
        return torch.cat([self.module(*part) for part in chunks(x, CHUNK)]).nan_to_num_().clamp_(-1e9, 1e9)

    def pull_back(self, weights: Tensor, x: Inputs, slopes: Tensor) -> Tensor:
        """The gradient in the weights of a function whose gradient in the outputs is `slopes`."""
        self.load(weights)
        self.module.eval()
        total = torch.zeros_like(weights)
        for part, slope in zip(chunks(x, CHUNK), slopes.split(CHUNK), strict=True):
            # Passing the slopes as `grad_outputs` would make torch import sympy, which takes over a second.
            gradients = torch.autograd.grad((self.module(*part) * slope).sum(), list(self.module.parameters()))
            total += torch.cat([gradient.flatten() for gradient in gradients])
        return total.nan_to_num_(0, 0, 0)

    def encode(self, weights: Tensor, header: str) -> bytes:
        """The same weights and header give the same bytes. That needs one metadata key: several come in any order."""
        parts = zip(self._shapes.items(), weights.split(self._sizes), strict=True)
        tensors = {name: part.view(shape).numpy() for (name, shape), part in parts}
        return safetensors.numpy.save(tensors, {"fedledger": header})

    def decode(self, tensors: Mapping[str, Mapping]) -> Tensor:
        """The flat vector for the tensors that `parse` found."""
        found = {name: (tensor["dtype"], tensor["shape"]) for name, tensor in tensors.items()}
        if found != {name: ("F32", shape) for name, shape in self._shapes.items()}:
            raise WrongTensors("the file's tensors are not the model's")
        return torch.cat([torch.frombuffer(tensors[name]["data"], dtype=torch.float32) for name in self._shapes])


def parse(data: bytes) -> tuple[str, dict[str, Mapping]]:
    """The header and the raw tensors of a safetensors file."""
    try:
        tensors = dict(safetensors.deserialize(data))
        return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["fedledger"], tensors
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError):
        raise Unreadable("the file is not safetensors with a fedledger header") from None

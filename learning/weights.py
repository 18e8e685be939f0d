"""A model's weights as one flat vector, and as a safetensors file."""

# pyright: reportPrivateImportUsage=false

import json
from collections.abc import Callable, Mapping
from itertools import chain

import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from ..common.errors import BadInput
from ..common.files import Unreadable, check_format
from .features import Features
from .modules import best_device, call, feed, is_frozen, pass_size, trainable, wide
from .records import Inputs, arguments, chunks, each
from .stack import Stack, stack_of

FROZEN_FORMAT = 1

MAX_OUTPUT = 1e9  # Outputs are cut there, so no label may be larger.

First = Callable[[nn.Linear, Tensor], Tensor | None]
"""May give the outputs of a linear layer that all the records go straight into."""


class WrongTensors(Unreadable):
    """A sound safetensors file whose names, shapes or types are not the model's."""


class Network:
    """A module through which any flat vector of its weights can be run, trained and stored.

    The vector is float32 on the CPU. It holds the trainable weights, and then the buffers named `running_*` outside
    frozen parts. All other tensors are the frozen base.
    """

    def __init__(self, module: nn.Module, device: torch.device | None = None) -> None:
        _refuse_unusable(module)
        # Sixteen bits would lose small steps, and replicas on different processors could not agree.
        self.module = module._apply(lambda tensor: wide(tensor) if tensor.is_floating_point() else tensor)
        self._device, self._placed = device, False
        self._frozen = {inner for part in module.modules() if is_frozen(part) for inner in part.modules()}
        self._dropouts = {part: part.dropout for part in module.modules() if isinstance(part, nn.RNNBase)}
        for part in module.modules():
            if isinstance(part, nn.Embedding | nn.EmbeddingBag):
                part.sparse = False
        self.shapes = {name: list(weight.shape) for name, weight in module.named_parameters() if weight.requires_grad}
        self.trained = sum(weight.numel() for weight in trainable(module))
        """How many of the vector's numbers are trainable weights."""
        for name, buffer in module.named_buffers():
            part, own = self._home(name)
            if own.startswith("running_") and buffer.is_floating_point() and part not in self._frozen:
                self.shapes[name] = list(buffer.shape)
        self._homes = [self._home(name) for name in self.shapes]
        self._sizes = [tensor.numel() for tensor in self._moving()]
        self.size = sum(self._sizes)
        self.max_file_bytes = _room(dict(zip(self.shapes, (4 * size for size in self._sizes), strict=True)))
        self.max_frozen_bytes = _room({name: tensor.nbytes for name, tensor in self.base().items()})
        self._features = Features(module, self.set_mode)

    def base(self) -> dict[str, Tensor]:
        """The tensors that training leaves alone."""
        named = chain(self.module.named_parameters(), self.module.named_buffers())
        return {n: t.detach() for n, t in named if n not in self.shapes and not n.endswith("num_batches_tracked")}

    def frozen_file(self) -> bytes | None:
        return (
            safetensors.torch.save(_copies(base), {"fedledger": str(FROZEN_FORMAT)}) if (base := self.base()) else None
        )

    def load_frozen(self, data: bytes) -> None:
        check_format("the frozen base", int(parse(data)[0]), FROZEN_FORMAT)
        found, base = safetensors.torch.load(data), self.base()
        if {n: (t.dtype, t.shape) for n, t in found.items()} != {n: (t.dtype, t.shape) for n, t in base.items()}:
            raise WrongTensors("the frozen base does not have the tensors of the plan's task")
        for name, tensor in base.items():
            tensor.copy_(found[name])
        self._features = Features(self.module, self.set_mode)

    def state_dict(self, weights: Tensor) -> dict[str, Tensor]:
        """The whole model, for `load_state_dict`. Tied weights are repeated, since safetensors cannot share them."""
        self.load(weights)
        return _copies(self.module.state_dict())

    def weights(self) -> Tensor:
        return torch.cat([tensor.flatten() for tensor in self._moving()]).to("cpu", torch.float32)

    def load(self, weights: Tensor) -> None:
        device = self.place()
        parts = zip(self._homes, self._moving(), weights.to(device).split(self._sizes), strict=True)
        for (_, name), tensor, part in parts:
            tensor.copy_(part.view(tensor.shape))
            if name == "running_var":  # A cheat's update could take it below zero.
                tensor.clamp_(min=0)

    def place(self) -> torch.device:
        """Move the module to its device. That waits until it runs, so a process that only stores it starts no CUDA."""
        device = self._device = self._device or best_device()
        if device.type == "cuda":  # With TF32's ten bits, CPU and GPU replicas would not agree.
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        if not self._placed:
            for part in self.module.to(device).modules():
                vars(part).update({name: t.to(device) for name, t in vars(part).items() if isinstance(t, Tensor)})
            for part in self._dropouts if device.type == "cuda" else ():
                vars(part)["flatten_parameters"] = _stay_flat
            self._placed = True
        return device

    def set_mode(self, training: bool, statistics: bool = True) -> None:
        """Frozen parts never train. Without `statistics`, no layer updates its running statistics."""
        for part in self.module.train(training).modules():
            if part in self._frozen or (not statistics and isinstance(part, _NormBase)):
                part.training = False
        if self.place().type == "cuda":  # cuDNN has a backward pass only in training mode.
            for part, dropout in self._dropouts.items():
                part.dropout, part.training = dropout if part.training else 0.0, True

    def staged(self, x: Inputs, apart: bool = False) -> tuple[nn.Module, Inputs]:
        """The module and the inputs, or a pair with the same outputs in which frozen features are already computed."""
        self.place()
        return self._features.staged(x, apart) if self._frozen else (self.module, x)

    @torch.no_grad()
    def outputs(self, weights: Tensor, x: Inputs, first: First | None = None) -> Tensor:
        """The logits, one row for each record. They are finite whatever the weights."""
        model, x, stack = self._to_score(weights, x)
        if stack is None:
            outputs = torch.cat([call(model, feed(model, part)) for part in chunks(x, pass_size(arguments(x)))])
        else:
            if first and stack.split and (found := first(stack.split[0], arguments(x)[0])) is not None:
                x, stack = found, stack.split[1]
            outputs = torch.cat([stack.outputs(*feed(model, part)) for part in chunks(x, stack.scoring_size)])
        return outputs.to("cpu", torch.float32).nan_to_num_().clamp_(-MAX_OUTPUT, MAX_OUTPUT)

    def pull_back(self, weights: Tensor, x: Inputs, slopes: Tensor) -> Tensor:
        """The gradient in the trainable weights of a function whose gradient in the outputs is `slopes`."""
        model, x, stack = self._to_score(weights, x)
        leaves = trainable(model)
        total = leaves[0].new_zeros(self.size)
        totals = {leaf: part.view(leaf.shape) for leaf, part in zip(leaves, total.split(self._sizes), strict=False)}
        size = stack.training_size if stack else pass_size(arguments(x))
        for part, slope in zip(chunks(x, size), slopes.split(size), strict=True):
            if stack:
                stack.add_gradients(arguments(part)[0], torch.arange(len(slope)), slope.reshape_as, totals, 1.0)
                continue
            outputs = call(model, feed(model, part))
            # Passing the slopes as `grad_outputs` would make torch import sympy, which takes over a second.
            value = (outputs * slope.to(outputs).reshape(outputs.shape)).sum()
            torch._foreach_add_([*totals.values()], torch.autograd.grad(value, leaves, materialize_grads=True))
        return total.to("cpu", torch.float32).nan_to_num_(0, 0, 0)

    def _to_score(self, weights: Tensor, x: Inputs) -> tuple[nn.Module, Inputs, Stack | None]:
        model, x = self.staged(x)
        self.load(weights)
        self.set_mode(False)
        like = feed(model, each(x, lambda part: part[:0]))
        return model, x, stack_of(model, like) if like[0].is_cpu else None

    def _home(self, name: str) -> tuple[nn.Module, str]:
        path, _, own = name.rpartition(".")
        return self.module.get_submodule(path), own

    def _moving(self) -> list[Tensor]:
        return [getattr(part, name).detach() for part, name in self._homes]

    def encode(self, weights: Tensor, header: str) -> bytes:
        """The same weights and header give the same bytes. That needs one metadata key: several come in any order."""
        parts = zip(self.shapes.items(), weights.split(self._sizes), strict=True)
        tensors = {name: part.view(shape).numpy() for (name, shape), part in parts}
        return safetensors.numpy.save(tensors, {"fedledger": header})

    def decode(self, tensors: Mapping[str, Mapping]) -> Tensor:
        """The flat vector for the tensors that `parse` found."""
        found = {name: (tensor["dtype"], tensor["shape"]) for name, tensor in tensors.items()}
        if found != {name: ("F32", shape) for name, shape in self.shapes.items()}:
            raise WrongTensors("the file's tensors are not the model's")
        return torch.cat([torch.frombuffer(tensors[name]["data"], dtype=torch.float32) for name in self.shapes])


def _stay_flat() -> None:
    """Flattening a recurrent layer again would move its weights to new memory in the middle of a round."""


def _refuse_unusable(module: nn.Module) -> None:
    if not isinstance(module, nn.Module):
        raise BadInput(f"The task's model is a {type(module).__name__}. Return a torch.nn.Module.")
    named = [*module.named_parameters(), *module.named_buffers()]
    problems = [
        f"{n} has no shape yet. Call the model once before returning it." for n, t in named if nn.parameter.is_lazy(t)
    ]
    problems += [f"{n} is complex. Keep its real and imaginary parts as floats." for n, t in named if t.is_complex()]
    if not trainable(module):
        problems.append("It has no weights to train. Leave requires_grad on for at least one.")
    if problems:
        raise BadInput("\n- ".join(["The task's model cannot be used:", *problems]))


def _room(sizes: Mapping[str, int]) -> int:
    """For a file of tensors with these names and bytes, with its header and sealing."""
    return sum(size + size // 400 + len(name) + 200 for name, size in sizes.items()) + 4096


def _copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}


def parse(data: bytes) -> tuple[str, dict[str, Mapping]]:
    """The header and the raw tensors of a safetensors file."""
    try:
        tensors = dict(safetensors.deserialize(data))
        return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["fedledger"], tensors
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError):
        raise Unreadable("the file is not safetensors with a fedledger header") from None

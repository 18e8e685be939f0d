"""Tries a task's model under a plan before anything is spent, and names every problem with its fix."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from ..common.errors import BadInput
from ..learning.modules import call, close, feed, pass_size, shaken, trainable
from ..learning.objective import Objective
from ..learning.recipe import Recipe
from ..learning.records import Records, arguments, chunks
from ..learning.weights import Network
from ..plan import Plan
from .trainer import OWN_LOOP

SAMPLE = 5
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select", "Clone", "ToCopy")


def check_model(plan: Plan, network: Network, recipe: Recipe, records: Records) -> None:
    """Raises BadInput unless the model trains on these records as its author means it to. It leaves no trace."""
    private, problems = plan.privacy.mode != "off", []
    network.place()
    if private:
        problems += [OWN_LOOP] if recipe.fit else _unfit_layers(network, plan.training.batch_norm == "frozen")
    rows = torch.linspace(0, len(records) - 1, min(SAMPLE, len(records)), dtype=torch.float64).long()
    sample, objective = records.take(rows), Objective(recipe.loss)
    given, y = feed(network.module, sample.x), sample.y.to(network.place())
    hint = f"It was called with {', '.join(f'{part.dtype} {list(part.shape)}' for part in given)}."
    if given[0].is_cuda:
        hint += " They were on the GPU. For a model that is written for a CPU, leave CUDA_VISIBLE_DEVICES empty."
    with _trying(problems, "The model fails on the records", hint), torch.no_grad():
        model, x = network.staged(records.x, apart=private)
        with shaken(network.module):
            network.set_mode(False)
            outputs = call(network.module, given)
            if unfit := list(_unfit_outputs(outputs, records, len(y), recipe)):
                raise BadInput(*unfit)
            if not y.is_floating_point():
                problems += _probabilities(network.module, given)
            for part in chunks(x, pass_size(arguments(x))):  # Later, an error would show which records were sampled.
                call(model, feed(model, part))
            if private:
                problems += _mixing(network.module, given, outputs, problems)
            if recipe.loss and not recipe.fit:
                with _trying(problems, "The loss fails", "It takes outputs and labels, and returns their mean loss."):
                    problems += _broadcasting(objective, outputs, y)
        if not recipe.fit:
            hint = "Every step from the weights to the loss must have a gradient."
            with _trying(problems, "Training fails", hint), torch.enable_grad(), shaken(network.module):
                network.set_mode(True, not private and plan.training.batch_norm == "train")
                count = 1 if private and not problems else SAMPLE
                problems += _changes(network, objective, [part[:count] for part in given], y[:count], private)
    if recipe.optimiser:
        with _trying(problems, "The optimiser fails", "It takes the weights, and returns a torch.optim.Optimizer."):
            _try_optimiser(network, recipe)
    if problems:
        raise BadInput("\n- ".join(["The task's model cannot be trained under this plan:", *problems]))


@contextmanager
def _trying(problems: list[str], what: str, hint: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        problems += error.args
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
        if not any(cause in problem for problem in problems):
            problems.append(f"{what} ({cause}). {hint}")


def _unfit_layers(network: Network, frozen: bool) -> Iterator[str]:
    network.set_mode(True)
    for path, part in network.module.named_modules():
        name = f"{type(part).__name__} {path!r}"
        instead = f"Replace it with nn.GroupNorm(1, {getattr(part, 'num_features', '')})"
        if isinstance(part, _BatchNorm) and not part.track_running_stats:
            yield f"{name} mixes the records of a batch. {instead}."
        elif isinstance(part, _NormBase) and part.track_running_stats and part.training and not frozen:
            keep = 'set batch_norm = "frozen" under [training] to keep the statistics that it has'
            yield f"{name} learns statistics from the records, which no noise covers. {instead}, or {keep}."


def _unfit_outputs(outputs: Tensor, records: Records, count: int, recipe: Recipe) -> Iterator[str]:
    y, columns = records.y, outputs.numel() // count
    if outputs.shape[:1] != (count,):
        yield f"It turns {count} records into outputs of shape {list(outputs.shape)}. Return one row for each record."
    elif y.is_floating_point():
        if columns != y[0].numel() and not recipe.loss:
            yield f"It predicts {columns} numbers for labels of {y[0].numel()}. Match them, or give classes as int64."
    elif y[0].numel() != 1:
        yield f"The labels have the shape {list(y.shape)}. Give one class for each record, or floats."
    elif not 0 <= y.min() <= y.max() < max(2, columns):
        yield (
            f"The labels go from {int(y.min())} to {int(y.max())}, and its outputs stand for classes 0 to "
            f"{max(1, columns - 1)}. Count classes from 0 and give each an output, or give floats for regression."
        )


def _probabilities(model: nn.Module, given: tuple[Tensor, ...]) -> list[str]:
    with torch.enable_grad():
        last = call(model, given).grad_fn
    while last and last.name().startswith(_RESHAPES):
        last = last.next_functions[0][0]
    if last and last.name().startswith(("Softmax", "Sigmoid")):
        return ["It returns probabilities, and the loss and scoring need logits. Drop its last softmax or sigmoid."]
    return []


def _mixing(model: nn.Module, given: tuple[Tensor, ...], outputs: Tensor, problems: list[str]) -> list[str]:
    """Private training runs each record alone. Mixing then leaks nothing, but trains another model than is scored."""
    if any("mixes the records" in problem for problem in problems):
        return []
    with _trying(problems, "It fails on a batch of one record", "Name the axis in squeeze(), and fix no batch size."):
        alone = torch.cat([call(model, part) for part in chunks(given, 1)])
        if not close(alone.nan_to_num(), outputs.nan_to_num()):
            second = [repr(path) for path, part in model.named_modules() if getattr(part, "batch_first", None) is False]
            fix = f"Set batch_first=True in {', '.join(second)}" if second else "Take no statistics over the first axis"
            return [
                f"A record's output depends on the others in its batch. {fix}, and draw nothing at random in eval()."
            ]
    return []


def _broadcasting(objective: Objective, outputs: Tensor, y: Tensor) -> Iterator[str]:
    """A loss that sets every output against every label cannot tell their order."""
    objective.mean(outputs, y)
    if outputs.shape == y.shape or outputs.numel() != y.numel():
        return
    ramp = torch.linspace(0.1, 0.9, 2 * y[0].numel())
    outputs, y = ramp.to(outputs).view(2, *outputs.shape[1:]), ramp.round().to(y).view(2, *y.shape[1:])
    if torch.allclose(objective.mean(outputs, y), objective.mean(outputs, y.flip(0)), 1e-6, 0):
        yield "The loss sets every output against every label, as [n, 1] against [n] does. Flatten both in it."


def _changes(network: Network, objective: Objective, given: list[Tensor], y: Tensor, private: bool) -> Iterator[str]:
    """What one training pass changes, other than through the optimiser."""
    model = network.module
    marks = {name: _mark(weight) for name, weight in model.named_parameters()}
    fixed = network.base()
    before = {n: b.clone() for n, b in model.named_buffers() if private or (n in fixed and b.is_floating_point())}
    torch.autograd.grad(objective.mean(objective.outputs(model, given), y), trainable(model), allow_unused=True)
    for name, weight in model.named_parameters():
        if private and _mark(weight) != marks[name]:
            yield f"forward changes the weight {name!r}, as max_norm does. No noise covers that: remove it."
    for name, buffer in model.named_buffers():
        if name in before and not torch.equal(buffer.nan_to_num(), before[name].nan_to_num()):
            fix = (
                "No noise covers that: keep it fixed" if private else "Start its name with running_ to have it averaged"
            )
            yield f"Training changes the buffer {name!r}. {fix}."


def _mark(weight: Tensor) -> tuple[int, float]:
    """A write through `.data` leaves the version as it is."""
    return weight._version, float(weight.detach().nansum())


def _try_optimiser(network: Network, recipe: Recipe) -> None:
    assert recipe.optimiser
    weights = trainable(network.module)
    with shaken(network.module):
        try:
            for weight in weights:
                weight.grad = torch.zeros_like(weight)
            recipe.optimiser(weights).step()
        finally:
            network.module.zero_grad()

"""PyTorch's recurrent layers, step by step. Its fused kernels give no gradient for each record."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_State = Sequence[Tensor]
_Cell = Callable[[Tensor, Tensor, _State], _State]
"""From the projections of the input and of the last output, and the last state, to the next state."""


def _lstm(given: Tensor, carried: Tensor, state: _State) -> _State:
    enter, keep, new, leave = (given + carried).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(given: Tensor, carried: Tensor, state: _State) -> _State:
    (reset, keep, new), (old_reset, old_keep, old_new) = given.chunk(3, -1), carried.chunk(3, -1)
    new = (new + (reset + old_reset).sigmoid() * old_new).tanh()
    return (new + (keep + old_keep).sigmoid() * (state[0] - new),)


def _tanh(given: Tensor, carried: Tensor, state: _State) -> _State:
    return ((given + carried).tanh(),)


def _relu(given: Tensor, carried: Tensor, state: _State) -> _State:
    return ((given + carried).relu(),)


def _step(cell: _Cell, linear: Linear, x: Tensor, state: Any, *weights: Tensor) -> Any:
    state = (state,) if isinstance(state, Tensor) else state
    state = cell(linear(x, weights[0], weights[2]), linear(state[0], weights[1], weights[3]), state)
    return state if cell is _lstm else state[0]


def _layers(cell: _Cell, linear: Linear, x: Tensor, first: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    biased, layers, dropout, training, both_ways, batch_first = options
    first, ways, time = (first,) if isinstance(first, Tensor) else first, 1 + both_ways, int(batch_first)
    each, last = len(weights) // (layers * ways), []
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, training) if layer and dropout else x, []
        for way in range(ways):
            place, order = layer * ways + way, -1 if way else 1
            entering, carrying, *rest = weights[place * each : (place + 1) * each]
            biases, projections = (rest[:2], rest[2:]) if biased else ((None, None), rest)
            state, steps = [part[place] for part in first], []
            for given in linear(x, entering, biases[0]).unbind(time)[::order]:
                state = cell(given, linear(state[0], carrying, biases[1]), state)
                if projections:
                    state = linear(state[0], projections[0], None), state[1]
                steps.append(state[0])
            outputs.append(torch.stack(steps[::order], time))
            last.append(state)
        x = torch.cat(outputs, -1) if both_ways else outputs[0]
    return x, *map(torch.stack, zip(*last, strict=True))


_CELLS = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _tanh, "rnn_relu": _relu}
UNROLLED: dict[Callable, Callable] = {
    getattr(torch, name + suffix): partial(run, cell)
    for name, cell in _CELLS.items()
    for suffix, run in (("", _layers), ("_cell", _step))
}
"""What stands in for each of PyTorch's functions. It takes a linear function, and then the same arguments."""

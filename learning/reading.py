"""Reads a model as a sequence of stock layers, if that is all that its `forward` does.

The code runs among stand-ins for its input, its modules and its globals. They offer stock layers and constants alone,
so code that gets through cannot look at values, draw at random or remember anything, and does the same on every call.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import axes_after, is_bare, shape_after

_CONSTANTS = bool, int, float, str, type(None)
_STANDING: WeakValueDictionary[int, Any] = WeakValueDictionary()  # So that `is` gives the same as ever.


class _Unreadable(Exception):
    pass


def layers_of(model: nn.Module, given: Sequence[Tensor]) -> list[nn.Module] | None:
    """Layers that give the model's outputs in its present mode, or None. No argument's values or length matter."""
    if len(given) != 1 or not given[0].is_floating_point():
        return None
    try:
        return _stand_in(model)(_Values([], given[0], given[0].dim())).taken()
    except Exception:
        return None


class _Opaque:
    """It refuses what any object would answer, since its answer need not be the real one's."""

    def __eq__(self, other: object = None) -> Any:
        raise _Unreadable

    __bool__ = __repr__ = __eq__


_RECORDS = _Opaque()  # Their number, on which nothing may depend.


class _Values(_Opaque):
    """Stands for a batch. It goes into one layer only, so the layers form a line."""

    def __init__(self, layers: list[nn.Module], first: Tensor, axes: int) -> None:
        self._layers, self._first, self._axes, self._taken = layers, first, axes, False

    def taken(self) -> list[nn.Module]:
        if self._taken:
            raise _Unreadable
        self._taken = True
        return self._layers

    def through(self, layer: nn.Module) -> "_Values":
        if not (axes := axes_after(layer, self._axes, self._first.device)):
            raise _Unreadable
        return _Values([*self.taken(), layer], self._first, axes)

    @property
    def shape(self) -> tuple:
        x = self._first[:0]
        for layer in self._layers:
            x = x.new_empty(0, *shape_after(layer, x))
        return _RECORDS, *x.shape[1:]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim] if dim else _RECORDS

    def dim(self) -> int:
        return self._axes

    def reshape(self, *shape: Any) -> "_Values":
        count, *rest = shape[0] if type(shape[0]) in (tuple, list) else shape
        if not (rest and (count is _RECORDS or (count == -1 and math.prod(rest) == math.prod(self.shape[1:])))):
            raise _Unreadable
        flat = self.through(_made(nn.Flatten))
        return flat if rest == [-1] else flat.through(_made(nn.Unflatten, 1, tuple(rest)))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "_Values":
        return self.through(_made(nn.Flatten, start_dim, end_dim))

    def contiguous(self) -> "_Values":
        return self

    def __getattr__(self, name: str) -> Callable:
        return partial(_FUNCTIONS[getattr(torch, name)], self)

    view = reshape


class _Part(_Opaque):
    """Stands for a module."""

    def __init__(self, module: nn.Module) -> None:
        if not is_bare(module):
            raise _Unreadable
        vars(self)["_Part__real"] = module

    def __call__(self, x: _Values, *args: Any, **kwargs: Any) -> _Values:
        if type(self.__real) is nn.Sequential or not type(self.__real).__module__.startswith("torch."):
            return self.forward(x, *args, **kwargs)
        if args or kwargs:
            raise _Unreadable
        return x.through(self.__real)

    def __getattr__(self, name: str) -> Any:
        module = self.__real
        if name in vars(module):
            return _stand_in(vars(module)[name])
        if not hasattr(type(module), name):
            return _stand_in(module._modules[name])
        found = inspect.getattr_static(type(module), name)
        return partial(_call, found, self) if type(found) is FunctionType else _stand_in(found)

    def __getitem__(self, place: Any) -> Any:
        return [*self][place]

    def __iter__(self) -> Iterator:
        if type(self.__real) not in (nn.Sequential, nn.ModuleList):
            raise _Unreadable
        return map(_stand_in, self.__real._modules.values())

    def __len__(self) -> int:
        return sum(1 for _ in iter(self))

    def __bool__(self) -> bool:
        return not {"__len__", "__bool__"} & {*dir(type(self.__real))} or len(self) > 0

    def __setattr__(self, name: str, value: object) -> None:
        raise _Unreadable


class _Globals(dict):
    """It stays empty unless the code writes to it."""

    def __init__(self, real: dict[str, Any]) -> None:
        self._real = real

    def __missing__(self, name: str) -> Any:
        return _stand_in(self._real[name]) if name in self._real else _BUILT_IN[name]


def _call(function: FunctionType, *args: Any, **kwargs: Any) -> Any:
    code, names = function.__code__, _Globals(function.__globals__)
    if code.co_freevars or function.__kwdefaults__ or _pries(code):
        raise _Unreadable
    dict.__setitem__(names, "__builtins__", {})
    result = FunctionType(code, names, argdefs=_stand_in(function.__defaults__))(*args, **kwargs)
    if len(names) > 1:
        raise _Unreadable
    return result


def _pries(code: CodeType) -> bool:
    """A handler could hide a refusal, and a name such as `__class__` would tell of the stand-in."""
    inner = any(_pries(value) for value in code.co_consts if type(value) is CodeType)
    return inner or bool(code.co_exceptiontable) or any(name.startswith("__") for name in code.co_names)


def _stand_in(value: Any) -> Any:
    if type(value) in _CONSTANTS:
        return value
    if type(value) is tuple:
        return tuple(map(_stand_in, value))
    if isinstance(value, nn.Module):
        return _STANDING.setdefault(id(value), _Part(value))
    if id(value) in _KNOWN:
        return _FUNCTIONS[value]
    return _STANDING.setdefault(id(value), partial(_call, value)) if type(value) is FunctionType else _LIBRARIES[value]


@cache
def _made(kind: type[nn.Module], *args: Any, training: bool = True, **kwargs: Any) -> nn.Module:
    """The same layer each time, so that a model reads the same."""
    return kind(*args, **kwargs).train(training)


def _like(kind: type[nn.Module]) -> Callable[..., _Values]:
    """The function whose other arguments are those of this layer's constructor."""
    return lambda x, *args, **kwargs: x.through(_made(kind, *args, **kwargs))


def _dropout(kind: type[nn.Module], x: _Values, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return x.through(_made(kind, p, training=training))


def _max_pool(kind: type[nn.Module], x: _Values, kernel_size: Any, stride: Any = None, padding: Any = 0) -> Any:
    return x.through(_made(kind, kernel_size, stride, padding))


_FUNCTIONS: dict[Any, Callable] = {
    **{
        getattr(library, name): _like(kind)
        for name, kind in {
            **{"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "log_softmax": nn.LogSoftmax},
            **{"leaky_relu": nn.LeakyReLU, "elu": nn.ELU, "selu": nn.SELU, "gelu": nn.GELU, "silu": nn.SiLU},
        }.items()
        for library in (torch, functional)
        if hasattr(library, name)
    },
    torch.flatten: _Values.flatten,
    functional.dropout: partial(_dropout, nn.Dropout),
    functional.dropout2d: partial(_dropout, nn.Dropout2d),
    functional.max_pool1d: partial(_max_pool, nn.MaxPool1d),
    functional.max_pool2d: partial(_max_pool, nn.MaxPool2d),
    functional.avg_pool2d: _like(nn.AvgPool2d),
    functional.adaptive_avg_pool2d: _like(nn.AdaptiveAvgPool2d),
}


def _library(module: Any, **inner: Any) -> SimpleNamespace:
    known = {name: _FUNCTIONS[value] for name, value in vars(module).items() if id(value) in _KNOWN}
    return SimpleNamespace(**known, **inner)


_KNOWN = set(map(id, _FUNCTIONS))
_LIBRARIES = {functional: _library(functional)}
_LIBRARIES[nn] = _library(nn, functional=_LIBRARIES[functional])
_LIBRARIES[torch] = _library(torch, nn=_LIBRARIES[nn])
_BUILT_IN = {
    "range": range,
    "enumerate": enumerate,
    "zip": zip,
    "len": lambda x: _RECORDS if type(x) is _Values else len(x),
}

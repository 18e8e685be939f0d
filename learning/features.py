"""What a model's frozen parts make of the records, computed once.

Trial passes find the parts whose output depends on the record alone. Those that the rest of the model reads are
answered from a cache, and those that only feed other such parts are skipped.
"""

# pyright: reportPrivateImportUsage=false

import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from .modules import call, close, feed, isolated, pass_size, shaken, trainable
from .records import Inputs, arguments, chunks

MAX_BYTES = 2**29
_ESCAPES = {"__bool__", "__int__", "__index__", "__float__", "__array__", "item", "tolist", "numpy", "equal"}

_Source = int | nn.Module
"""An argument of the model, by its place, or one of its parts."""


class Shortcut(nn.Module):
    """The model, called with the tensors of the `kept` sources. The others give one blank row of type `blank`."""

    def __init__(
        self, model: nn.Module, samples: Mapping[_Source, Any], kept: Sequence[_Source], blank: type = Tensor
    ) -> None:
        super().__init__()
        self.model = model
        self.kept = tuple(kept)
        self._layouts = tuple(tree_flatten(samples[source])[1] for source in kept)
        self._blanks = tuple(
            (s, tree_map(partial(_blank, blank), sample)) for s, sample in samples.items() if s not in kept
        )
        self._types = tuple(leaf.dtype for source in kept for leaf in tree_leaves(samples[source]))

    def forward(self, *given: Tensor) -> Tensor:
        leaves = (leaf.to(dtype, copy=True) for leaf, dtype in zip(given, self._types, strict=True))
        values = {source: tree_map(torch.clone, blank) for source, blank in self._blanks}  # It may work in place.
        for source, layout in zip(self.kept, self._layouts, strict=True):
            values[source] = tree_unflatten([next(leaves) for _ in range(layout.num_leaves)], layout)
        parts = {s: lambda *_, value=value, **__: value for s, value in values.items() if isinstance(s, nn.Module)}
        with _replaced(parts):
            return self.model(*(values[place] for place in range(len(values) - len(parts))))


class Features:
    """A cache of whole data sets, from which the least recently used go first. One too large for it is not kept."""

    def __init__(self, model: nn.Module, set_mode: Callable[[bool], None]) -> None:
        self._model, self._set_mode = model, set_mode
        self._shortcuts: dict[tuple, Shortcut | None] = {}
        self._kept: OrderedDict[tuple, tuple[list[ref[Tensor]], tuple[Tensor, ...]]] = OrderedDict()

    def staged(self, x: Inputs, apart: bool) -> tuple[nn.Module, Inputs]:
        """A model and inputs with the same outputs and less work. `apart` lets no record's features see another."""
        given = arguments(x)
        kind = tuple((part.shape[1:], part.dtype) for part in given)
        if kind not in self._shortcuts:
            self._shortcuts[kind] = None
            with suppress(Exception):  # A model that fails a trial runs whole.
                self._shortcuts[kind] = self._find(feed(self._model, tuple(map(_made_up, given))))
        if (shortcut := self._shortcuts[kind]) is None:
            return self._model, x
        for stale in [key for key, (owners, _) in self._kept.items() if any(owner() is None for owner in owners)]:
            del self._kept[stale]
        key = (apart, *((id(part), part.is_inference() or part._version) for part in given))
        if key not in self._kept:
            try:
                features = self._compute(shortcut, given, apart)
            except Exception:  # It skips a part for some record, or fails on one, which no error may show.
                features = self._shortcuts[kind] = None
            if features is None:
                return self._model, x
            self._kept[key] = [ref(part) for part in given], features
        self._kept.move_to_end(key)
        return shortcut, (*(given[s] for s in shortcut.kept if isinstance(s, int)), *self._kept[key][1])

    @torch.no_grad()
    def _compute(self, shortcut: Shortcut, given: tuple[Tensor, ...], apart: bool) -> tuple[Tensor, ...] | None:
        parts = [source for source in shortcut.kept if isinstance(source, nn.Module)]

        def together(*some: Tensor) -> list[Tensor]:
            with isolated(self._model, in_place=apart):
                seen = _watch(self._model, some, parts)
            return tree_leaves([seen[part] for part in parts])

        def one_by_one(*some: Tensor) -> list[Tensor]:
            rows = [part[:, None] for part in some]
            with suppress(Exception), sdpa_kernel(SDPBackend.MATH):
                return [leaf[:, 0] for leaf in torch.func.vmap(together)(*rows)]
            return [torch.cat(leaves) for leaves in zip(*map(together, *rows), strict=True)]

        self._set_mode(False)
        first = together(*feed(self._model, tuple(map(_made_up, given))))
        room = MAX_BYTES - len(given[0]) * sum(leaf[0].nbytes for leaf in first)
        if room < 0:
            return None
        while sum(leaf.nbytes for _, features in self._kept.values() for leaf in features) > room:
            self._kept.popitem(last=False)
        features, size = tuple(leaf.new_empty(len(given[0]), *leaf.shape[1:]) for leaf in first), pass_size(given)
        for some, places in zip(chunks(given, size), chunks(features, size), strict=True):
            torch._foreach_copy_(places, (one_by_one if apart else together)(*feed(self._model, some)))
        return features

    @torch.no_grad()
    def _find(self, three: tuple[Tensor, ...]) -> Shortcut | None:
        model, rows, device = self._model, [2, 0], three[0].device
        parts = [part for part in model.modules() if not trainable(part)]
        with isolated(model):
            self._set_mode(False)
            first = _watch(model, three, parts)
        with shaken(model):
            self._set_mode(True)
            with _undrawn(device) as undrawn:
                second = _watch(model, [part[rows] for part in three], parts, undrawn)

            def is_steady(part: nn.Module) -> bool:
                pairs = zip(tree_leaves(first.get(part)), tree_leaves(second[part]), strict=False)
                return all(isinstance(a, Tensor) and a.shape[:1] == (3,) and close(a[rows], b) for a, b in pairs)

            samples: dict[_Source, Any] = dict(enumerate(three)) | {p: first[p] for p in second if is_steady(p)}
            if not any(list(source.parameters()) for source in samples if isinstance(source, nn.Module)):
                return None
            self._set_mode(False)
            expected = call(model, [part[rows] for part in three])

            def suffices(kept: list[_Source]) -> bool:
                with suppress(Exception):
                    given = [leaf[rows] for source in kept for leaf in tree_leaves(samples[source])]
                    found = call(Shortcut(model, samples, kept, _Marked), given)
                    return not isinstance(found, _Marked) and close(found, expected)
                return False

            kept = list(samples)
            for source in samples:
                if suffices(fewer := [other for other in kept if other is not source]):
                    kept = fewer
            useful = any(isinstance(source, nn.Module) for source in kept) and suffices(kept)
            return Shortcut(model, samples, kept) if useful else None


class _Marked(Tensor):
    """Whatever is computed from one is one too. Its values cannot get out by another way."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if name in _ESCAPES or (name.endswith("_") and not isinstance(args[0], cls)):
            raise ValueError("a skipped part's output is read")
        return result


def _made_up(part: Tensor) -> Tensor:
    """Three records for the trials. What real ones decided would be outside the privacy accounting."""
    values = torch.rand(3, *part.shape[1:], generator=torch.Generator().manual_seed(0))
    if part.dtype in (torch.uint8, torch.bool):
        return (values * 256).byte() if part.dtype == torch.uint8 else values > 0.5
    return values if part.is_floating_point() else torch.ones_like(values, dtype=part.dtype)


@contextmanager
def _undrawn(device: torch.device) -> Iterator[Callable[[], bool]]:
    """Whether nothing random has been drawn yet.

    Python's draws are watched in this thread alone, since other threads move its generator too.
    """

    def dice() -> tuple:
        on_gpu = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
        return len(draws), torch.get_rng_state().numpy().tobytes(), on_gpu

    def spy(_: Any, event: str, called: Any) -> None:
        if event == "c_call" and isinstance(getattr(called, "__self__", None), random.Random):
            draws.append(called)

    draws: list[Callable] = []
    first, profiler = dice(), sys.getprofile()
    sys.setprofile(spy)
    try:
        yield lambda: dice() == first
    finally:
        sys.setprofile(profiler if callable(profiler) else None)


def _blank(kind: type, sample: Tensor) -> Tensor:
    return torch.full_like(sample[:1], torch.nan if sample.is_floating_point() else 0).as_subclass(kind)


@contextmanager
def _replaced(forwards: Mapping[nn.Module, Callable]) -> Iterator[None]:
    before = {part: vars(part)["forward"] for part in forwards if "forward" in vars(part)}
    try:
        for part, forward in forwards.items():
            vars(part)["forward"] = forward
        yield
    finally:
        for part in forwards:
            del vars(part)["forward"]
        for part, forward in before.items():
            vars(part)["forward"] = forward


def _watch(
    model: nn.Module, given: Sequence[Tensor], parts: Sequence[nn.Module], counts: Callable[[], bool] = lambda: True
) -> dict[nn.Module, Any]:
    """The output of each of the parts that is called once, not by another of them, and while `counts`."""
    seen: dict[nn.Module, list] = {}
    inside: list[nn.Module] = []

    def spy(part: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        inside.append(part)
        output = forward(*args, **kwargs)
        inside.pop()
        if not inside:
            seen.setdefault(part, []).append(tree_map_only(Tensor, torch.clone, output) if counts() else None)
        return output

    with _replaced({part: partial(spy, part, part.forward) for part in parts}):
        call(model, [part.clone() for part in given])
    return {part: outputs[0] for part, outputs in seen.items() if len(outputs) == 1 and outputs[0] is not None}

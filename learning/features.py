"""What a model's frozen parts make of the records, computed once.

Trial passes find the parts whose output depends on the record alone. Those that the rest of the model reads are
answered from a cache, and those that only feed other such parts are skipped.
"""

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

_Source = int | nn.Module
"""An argument of the model, by its place, or one of its parts."""


class Shortcut(nn.Module):
    """The model, called with the tensors of the `kept` sources. The others are NaN, so that any use of them shows."""

    def __init__(self, model: nn.Module, samples: Mapping[_Source, Any], kept: Sequence[_Source]) -> None:
        super().__init__()
        self.model = model
        self.kept = tuple(kept)
        self._layouts = tuple(tree_flatten(samples[source])[1] for source in kept)
        self._blanks = tuple((s, tree_map(_blank, sample)) for s, sample in samples.items() if s not in kept)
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
        if len(given[0]) < 3:
            return self._model, x
        kind = tuple((part.shape[1:], part.dtype) for part in given)
        if kind not in self._shortcuts:
            self._shortcuts[kind] = self._find(feed(self._model, tuple(part[:3] for part in given)))
        if (shortcut := self._shortcuts[kind]) is None:
            return self._model, x
        for stale in [key for key, (owners, _) in self._kept.items() if any(owner() is None for owner in owners)]:
            del self._kept[stale]
        key = (apart, *((id(part), part.is_inference() or part._version) for part in given))
        if key not in self._kept:
            if (features := self._compute(shortcut, given, apart)) is None:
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
        first = together(*feed(self._model, tuple(part[:2] for part in given)))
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
        model, rows = self._model, [2, 0]
        parts = [part for part in model.modules() if not trainable(part)]
        with isolated(model):
            self._set_mode(False)
            first = _watch(model, three, parts)
        with shaken(model):
            self._set_mode(True)
            second = _watch(model, [part[rows] for part in three], parts)

            def is_steady(part: nn.Module) -> bool:
                pairs = zip(tree_leaves(first[part]), tree_leaves(second.get(part)), strict=False)
                tensors = all(isinstance(leaf, Tensor) and leaf.shape[:1] == (3,) for leaf in tree_leaves(first[part]))
                return tensors and all(isinstance(b, Tensor) and close(a[rows], b) for a, b in pairs)

            samples: dict[_Source, Any] = dict(enumerate(three)) | {p: first[p] for p in first if is_steady(p)}
            if not any(list(source.parameters()) for source in samples if isinstance(source, nn.Module)):
                return None
            self._set_mode(False)
            expected = call(model, [part[rows] for part in three])

            def suffices(kept: list[_Source]) -> bool:
                with suppress(Exception):
                    given = [leaf[rows] for source in kept for leaf in tree_leaves(samples[source])]
                    return close(call(Shortcut(model, samples, kept), given), expected)
                return False

            kept = list(samples)
            for source in samples:
                if suffices(fewer := [other for other in kept if other is not source]):
                    kept = fewer
            useful = any(isinstance(source, nn.Module) for source in kept) and suffices(kept)
            return Shortcut(model, samples, kept) if useful else None


def _blank(sample: Tensor) -> Tensor:
    return torch.full_like(sample[:1], torch.nan if sample.is_floating_point() else 0)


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


def _watch(model: nn.Module, given: Sequence[Tensor], parts: Sequence[nn.Module]) -> dict[nn.Module, Any]:
    """The output of each of the parts that is called once, and not by another of them."""
    seen: dict[nn.Module, list] = {}
    inside: list[nn.Module] = []

    def spy(part: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        inside.append(part)
        output = forward(*args, **kwargs)
        inside.pop()
        if not inside:
            seen.setdefault(part, []).append(tree_map_only(Tensor, torch.clone, output))
        return output

    with _replaced({part: partial(spy, part, part.forward) for part in parts}):
        call(model, [part.clone() for part in given])
    return {part: outputs[0] for part, outputs in seen.items() if len(outputs) == 1}

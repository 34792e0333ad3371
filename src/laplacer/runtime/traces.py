"""Which calls of a placed model can share one trace: those for which all that `forward` read is unchanged."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from laplacer.runtime.compiled import CompiledCall
from laplacer.sources.tracing.attribute_reads import Reads, read_part
from laplacer.sources.tracing.calls import Call, mode_fingerprint
from laplacer.sources.tracing.mask_checks import evaluate
from laplacer.sources.tracing.python_objects import ATOMS, contents, is_installed, summary
from laplacer.sources.tracing.torch_internals import (
    BUFFERS,
    PARAMETERS,
    TABLES,
    accumulation_hooks,
    global_hooks,
    gradient_hooks,
    write_count,
)

MAX_KEPT = 32
_OPERATORS = ("__call__", "__getattr__", "__getitem__", "__iter__", "__len__", "__bool__", "__float__")


@dataclass(eq=False)
class _Kept:
    kind: Hashable
    fingerprint: "_Fingerprint"
    traced: CompiledCall


class Traces:
    """Keeps what was worked out for the latest kinds of call."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a placed model traces for itself."""
        return Traces, ()

    def get(
        self, model: torch.nn.Module, call: Call, training: bool, make: Callable[[], CompiledCall]
    ) -> CompiledCall:
        leaves = tuple(map(_kind, call.leaves.values()))
        precision = call.autocast, call.loss_scale is None, torch.get_default_dtype()
        kind = training, call.structure, leaves, mode_fingerprint(model, call.autocast), precision
        for index, kept in enumerate(self._kept):
            if (
                kept.kind == kind
                and _takes_same_path(kept.traced, call)
                and kept.fingerprint.holds_for(model)
            ):
                self._kept.insert(0, self._kept.pop(index))
                return kept.traced
        current = [kept for kept in self._kept if kept.fingerprint.holds_for(model)]
        traced = make()
        # What a hook noted during this trace must not outdate the others, which would outdate it in turn.
        for kept in current:
            kept.fingerprint = _Fingerprint(model, kept.fingerprint.reads)
        self._kept.insert(0, _Kept(kind, _Fingerprint(model, traced.split.whole.reads), traced))
        if len(self._kept) > MAX_KEPT:
            self._kept.pop()
            warnings.warn(
                f"{type(model).__name__} has been traced over {MAX_KEPT} times, which is slow. Each new "
                "shape, argument that is no tensor, or change to what `forward` reads needs a trace. "
                "Pad to a few shapes, and hold numbers that change in buffers or input tensors.",
                stacklevel=1,
            )
        return traced


def _takes_same_path(traced: CompiledCall, call: Call) -> bool:
    """A padded or packed batch needs a mask, which a plain one of the same shape does without."""
    return all(evaluate(check, call.tensors) == check.answer for check in traced.split.whole.mask_checks)


def _kind(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype, leaf.requires_grad) if isinstance(leaf, torch.Tensor) else repr(leaf)


class _Fingerprint:
    """Its `tokens` stay equal as long as all that can be reached from the attributes in `reads` does."""

    def __init__(self, model: torch.nn.Module, reads: Reads) -> None:
        self.reads, self.tokens = reads, list[Any]()
        # Kept, so that no other object takes an identity that a token holds.
        self._objects: list[Any] = [model, global_hooks()]
        self._state, self._classes = set[int](), set[Hashable]()
        numbers: dict[int, int] = {}
        for item in self._objects:
            if (kind := type(item)) in ATOMS:
                self.tokens += kind, item
            elif kind in (OrderedDict, dict) and not item:  # most are empty, and this runs at every step
                self.tokens.append(kind)
            elif id(item) in numbers:
                self.tokens.append(numbers[id(item)])
            else:
                numbers[id(item)] = len(numbers)
                self._add(item)

    def holds_for(self, model: torch.nn.Module) -> bool:
        return _Fingerprint(model, self.reads).tokens == self.tokens

    def _add(self, item: Any) -> None:
        kind = type(item)
        if issubclass(kind, torch.Tensor):
            self._add_tensor(item)
        elif issubclass(kind, torch.nn.Module):
            self._add_module(item)
        elif (inside := contents(item)) is None:
            self.tokens.append(summary(item) or id(item))
        else:
            inside = read_part(item, inside, self.reads)
            self.tokens += kind, len(inside)
            self._objects += *inside, *inside.values()
        if id(item) in self.reads:
            self._add_class(kind, self.reads[id(item)])

    def _add_module(self, module: torch.nn.Module) -> None:
        own = dict(read_part(module, vars(module), self.reads))
        weights = own[PARAMETERS].values(), own[BUFFERS].values()
        self._state.update(*(map(id, table) for table in weights))
        for table in map(own.pop, TABLES):
            self.tokens.append(list(table))
            self._objects += table.values()
        self.tokens += id(module), type(module), list(own)
        self._objects += own.values()

    def _add_class(self, kind: type, names: dict[str, None]) -> None:
        """The members that were read, and those like `__call__` that Python finds without a read."""
        if (key := (kind, *names)) in self._classes:
            return
        self._classes.add(key)
        for base in kind.__mro__:
            special = [] if is_installed(base.__module__) else [n for n in vars(base) if n in _OPERATORS]
            self._objects += [vars(base)[name] for name in (*names, *special) if name in vars(base)]

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        """Weights and buffers are looked up at every call. Of another tensor, the trace may hold values."""
        self.tokens += tensor.shape, tensor.dtype, tensor.layout == torch.strided and tensor.stride()
        if id(tensor) not in self._state:
            is_read_anew = tensor.is_inference() or isinstance(tensor, torch.nn.Parameter)
            self.tokens += id(tensor), is_read_anew or write_count(tensor)
        self._objects += gradient_hooks(tensor), accumulation_hooks(tensor)

"""Which calls of a placed model can share one trace: those for which all that `forward` read is unchanged."""

import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from unittest.mock import patch

import torch

from laplacer.sources.tracing.calls import Call, mode_fingerprint
from laplacer.sources.tracing.python_objects import ATOMS, contents, summary
from laplacer.sources.tracing.side_effects import global_hooks

MAX_KEPT = 32
# Torch reads these from a module's `__dict__`.
_TABLES = ("_modules", "_parameters", "_buffers")
_EVERY = "__dict__"

Traced = TypeVar("Traced")
Reads = dict[int, dict[str, None]]  # the attributes that were read, by their module's identity


@dataclass(eq=False)
class _Kept:
    kind: Hashable
    fingerprint: "_Fingerprint"
    traced: Any


class Traces(Generic[Traced]):
    """Keeps what was worked out for the latest kinds of call."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a placed model traces for itself."""
        return Traces, ()

    def get(self, model: torch.nn.Module, call: Call, training: bool, make: Callable[[], Traced]) -> Traced:
        leaves = tuple(map(_kind, call.leaves.values()))
        kind = training, call.structure, leaves, mode_fingerprint(model), torch.get_default_dtype()
        for index, kept in enumerate(self._kept):
            if kept.kind == kind and kept.fingerprint.holds_for(model):
                self._kept.insert(0, self._kept.pop(index))
                return kept.traced
        current = [kept for kept in self._kept if kept.fingerprint.holds_for(model)]
        with _noting_reads() as reads:
            traced = make()
        # What a hook noted during this trace must not outdate the others, which would outdate it in turn.
        for kept in current:
            kept.fingerprint = _Fingerprint(model, kept.fingerprint.reads)
        self._kept.insert(0, _Kept(kind, _Fingerprint(model, reads), traced))
        if len(self._kept) > MAX_KEPT:
            self._kept.pop()
            warnings.warn(
                f"{type(model).__name__} has been traced over {MAX_KEPT} times, which is slow. Each new "
                "shape, argument that is no tensor, or change to what `forward` reads needs a trace. "
                "Pad to a few shapes, and hold numbers that change in buffers or input tensors.",
                stacklevel=1,
            )
        return traced


def _kind(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype, leaf.requires_grad) if isinstance(leaf, torch.Tensor) else repr(leaf)


@contextmanager
def _noting_reads() -> Iterator[Reads]:
    """A module may hold much that `forward` never looks at, such as a history of losses."""
    reads: Reads = {}

    def noted(module: torch.nn.Module, name: str) -> Any:
        reader = sys._getframe(1).f_globals.get("__name__", "") if name == _EVERY else ""
        if not reader.startswith(("torch.", "laplacer.")):
            reads.setdefault(id(module), {})[name] = None
        return object.__getattribute__(module, name)

    with patch.object(torch.nn.Module, "__getattribute__", noted):
        yield reads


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
        if isinstance(item, torch.nn.Module):
            self._add_module(item)
        elif isinstance(item, torch.Tensor):
            self._add_tensor(item)
        elif (inside := contents(item)) is None:
            self.tokens.append(summary(item) or id(item))
        else:
            self.tokens += type(item), len(inside)
            self._objects += *inside, *inside.values()

    def _add_module(self, module: torch.nn.Module) -> None:
        kind, own, names = type(module), vars(module), self.reads.get(id(module), {})
        held = [name for name in (own if _EVERY in names else names) if name in own and name not in _TABLES]
        self.tokens += id(module), kind, held
        self._objects += map(own.__getitem__, held)
        for table in map(own.__getitem__, _TABLES):
            self.tokens.append(list(table))
            self._objects += table.values()
        self._state.update(map(id, own["_buffers"].values()), map(id, own["_parameters"].values()))
        if (key := (kind, *names)) not in self._classes:
            self._classes.add(key)
            self._objects += [
                vars(base)[name] for name in names for base in kind.__mro__ if name in vars(base)
            ]

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        """Weights and buffers are looked up at every call. Of another tensor, the trace may hold values."""
        self.tokens += tensor.shape, tensor.dtype, tensor.layout == torch.strided and tensor.stride()
        if id(tensor) not in self._state:
            is_read_anew = tensor.is_inference() or isinstance(tensor, torch.nn.Parameter)
            self.tokens += id(tensor), is_read_anew or tensor._version
        self._objects += tensor._backward_hooks, tensor._post_accumulate_grad_hooks

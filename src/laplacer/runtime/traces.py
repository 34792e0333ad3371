"""Which calls of a placed model can share one trace: those for which all that `forward` read is unchanged."""

import sys
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar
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


class _Kept(NamedTuple):
    kind: Hashable
    reads: Reads
    fingerprint: list[Any]
    alive: list[Any]  # so that no other object takes an identity that the fingerprint holds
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
            if kept.kind == kind and kept.fingerprint == _fingerprint(model, kept.reads)[0]:
                self._kept.insert(0, self._kept.pop(index))
                return kept.traced
        current = [kept.fingerprint == _fingerprint(model, kept.reads)[0] for kept in self._kept]
        with _noting_reads() as reads:
            traced = make()
        # What a hook noted down during this trace must not outdate the others, which would outdate it in turn.
        for index, kept in enumerate(self._kept):
            if current[index]:
                self._kept[index] = _Kept(
                    kept.kind, kept.reads, *_fingerprint(model, kept.reads), kept.traced
                )
        self._kept.insert(0, _Kept(kind, reads, *_fingerprint(model, reads), traced))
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


def _fingerprint(model: torch.nn.Module, reads: Reads) -> tuple[list[Any], list[Any]]:
    """Equal as long as all that can be reached from those attributes is. Also returns the objects met."""
    state = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    objects: list[Any] = [model, global_hooks()]
    tokens: list[Any] = []
    numbers, members = dict[int, int](), set[tuple[type, str]]()
    for item in objects:
        if (kind := type(item)) in ATOMS:
            tokens += kind, item
            continue
        if id(item) in numbers:
            tokens.append(numbers[id(item)])
            continue
        numbers[id(item)] = len(numbers)
        if isinstance(item, torch.nn.Module):
            names, own = reads.get(id(item), {}), vars(item)
            inside: Any = (
                own if _EVERY in names else {name: own[name] for name in (*_TABLES, *names) if name in own}
            )
            fresh = [name for name in names if (kind, name) not in members]
            members.update((kind, name) for name in fresh)
            objects += [vars(base)[name] for name in fresh for base in kind.__mro__ if name in vars(base)]
            tokens.append(id(item))
        elif (inside := contents(item)) is None:
            tokens.append(summary(item) or id(item))
            continue
        elif isinstance(item, torch.Tensor):
            tokens += (
                item.shape,
                item.dtype,
                item.layout == torch.strided and item.stride(),
                id(item) in state or _identity(item),
            )
        tokens += kind, len(inside)
        objects += inside
        objects += inside.values()
    return tokens, objects


def _identity(tensor: torch.Tensor) -> Hashable:
    """A trace holds on to a tensor that is no weight or buffer, and may have read its values as numbers."""
    return id(tensor), tensor.is_inference() or isinstance(tensor, torch.nn.Parameter) or tensor._version

"""Which calls of a placed model can share one trace."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import torch

from laplacer.sources.tracing.calls import Call, mode_fingerprint

MAX_KEPT = 32
_SETTINGS = frozenset((bool, int, float, str))
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

Traced = TypeVar("Traced")


class Traces(Generic[Traced]):
    """Keeps what was worked out for the latest kinds of call."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Traced] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a placed model traces for itself."""
        return Traces, ()

    def get(self, model: torch.nn.Module, call: Call, training: bool, make: Callable[[], Traced]) -> Traced:
        leaves = tuple(map(_kind, call.leaves.values()))
        key = training, call.structure, leaves, mode_fingerprint(model), tuple(_settings(model))
        traced = self._kept[key] = self._kept.pop(key) if key in self._kept else make()
        if len(self._kept) > MAX_KEPT:
            del self._kept[next(iter(self._kept))]
            warnings.warn(
                f"{type(model).__name__} has been traced over {MAX_KEPT} times, which is slow. Each new "
                "shape, argument that is no tensor, or value of an attribute needs a trace. Pad to a few "
                "shapes, and hold numbers that change in buffers or input tensors.",
                stacklevel=1,
            )
        return traced


def _kind(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else repr(leaf)


def _settings(model: torch.nn.Module) -> Iterator[Hashable]:
    """What a trace takes as constant, but a training loop may change: a temperature, a mask, a hook."""
    for module in model.modules():
        attributes = vars(module)
        for value in attributes.values():
            if type(value) in _SETTINGS:
                yield value
            elif type(value) is torch.Tensor:
                yield id(value), value.is_inference() or value._version
        for table in _HOOKS:
            yield from attributes[table]
        for weight in module._parameters.values():
            yield from getattr(weight, "_backward_hooks", None) or ()

"""The quickest way to call an ATen op from Python.

`torch.ops.aten.add.Tensor(a, b)` boxes its arguments, and takes about twice as long as `torch.add(a, b)`.
But such a binding chooses an overload by itself, and may take other arguments than the op of its name.
So each is tried once, and used only if it hands the dispatcher the very same call.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from laplacer.sources.tracing.program import Formula, Op, Ref
from laplacer.sources.tracing.torch_internals import (
    BINDINGS,
    OpOverload,
    TorchDispatchMode,
    boxed_call,
    disable_dispatch_modes,
)

_SAME_AS_LEFT_OUT = (("pin_memory", False), ("layout", torch.strided))
_chosen: dict[Hashable, Callable[..., Any]] = {}


def fastest_call(function: Any, op: Op) -> Callable[..., Any]:
    """The fastest function that does the same as `function` on arguments like the op's."""
    if type(function) is not OpOverload:
        return function
    key = function, _kinds(op.args), tuple(op.kwargs), _kinds(tuple(op.kwargs.values()))
    if key not in _chosen:
        _chosen[key] = _binding(function, op) or boxed_call(function)
    return _chosen[key]


def _kinds(item: Any) -> Any:
    """All about an argument that decides a binding's overload.

    A tensor of one entry can pass for a number.
    """
    kind = type(item)
    if kind is Ref:
        return item.layout.dtype, len(item.layout.shape), item.layout.numel == 1
    return tuple(map(_kinds, item)) if kind is list or kind is tuple else kind


def _binding(function: Any, op: Op) -> Callable[..., Any] | None:
    if function.namespace != "aten":
        return None
    with disable_dispatch_modes(), torch.no_grad():
        args, kwargs = _example(op.args), {name: _example(item) for name, item in op.kwargs.items()}
        if "device" in kwargs:
            kwargs["device"] = torch.device("meta")
        wanted = _first_dispatch(function, args, kwargs)
        for space in BINDINGS if wanted else ():
            binding = getattr(space, function.overloadpacket.__name__, None)
            if binding and _first_dispatch(binding, args, kwargs) == wanted:
                return binding
    return None


def _example(item: Any) -> Any:
    kind = type(item)
    if kind is Ref:
        return item.layout.empty("meta")
    # A formula's number has no type yet, and no binding takes the formula itself.
    return list(map(_example, item)) if kind in (list, tuple) else object() if kind is Formula else item


class _DispatchedError(Exception):
    """Ends a trial call before its kernel runs."""


class _Interception(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = [pair for pair in (kwargs or {}).items() if pair not in _SAME_AS_LEFT_OUT]
        raise _DispatchedError(func, _described(args), _described(sorted(named)))


def _first_dispatch(function: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    try:
        with _Interception():
            function(*args, **kwargs)
    except _DispatchedError as call:
        return call.args
    except Exception:  # each binding refuses arguments in its own way
        return None
    return None


def _described(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return list(map(_described, item))
    return id(item) if isinstance(item, torch.Tensor) else repr(item)

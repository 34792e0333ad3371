"""From a trace's values to real tensors, and the few ops that a trace must work out while it is made."""

from typing import Any

import torch

from laplacer.sources.tracing.aten_calls import flat_results
from laplacer.sources.tracing.program import Formula, Op, Ref, TensorLayout, Value
from laplacer.sources.tracing.torch_internals import evaluate

Tensors = dict[Value, torch.Tensor]


def view(ref: Ref, tensors: Tensors) -> torch.Tensor:
    base = tensors[ref.value]
    if ref.is_whole:
        return base
    return base.as_strided(ref.layout.shape, ref.layout.stride, base.storage_offset() + ref.offset)


def conform(tensor: torch.Tensor, layout: TensorLayout) -> torch.Tensor:
    """The tensor with the traced strides, which views rely on. A device's kernel may have chosen others."""
    (shape, wanted, _), strides = layout, tensor.stride()
    if strides == wanted or tensor.shape != shape:
        return tensor
    for size, stride, traced in zip(shape, strides, wanted, strict=True):
        if stride != traced and size != 1:
            return tensor.new_empty_strided(shape, wanted).copy_(tensor)
    return tensor


def number_of(formula: Formula, *items: torch.Tensor) -> Any:
    """Evaluate a formula. `items` are the tensors of its symbols, in their order."""
    numbers = {symbol: tensor.item() for symbol, tensor in zip(formula.items, items, strict=True)}
    return evaluate(formula.expression, numbers)


def run_op(op: Op, tensors: Tensors, device: torch.device) -> None:
    """Run the op, and add its results to `tensors`."""
    assert op.function
    seen = tensors
    if op.rewrites:
        seen = {value: tensors[value] for value in op.reads()}
        for old, new in op.rewrites.items():
            seen[old] = tensors[new] = tensors[old].clone()
    args = [_argument(item, seen) for item in op.args]
    kwargs = {key: _argument(item, seen) for key, item in op.kwargs.items()}
    if "device" in kwargs or (op.args and type(op.args[0]) is TensorLayout):
        kwargs["device"] = device
    result = op.function(*args, **kwargs)
    for value, tensor in zip(op.results, flat_results(result), strict=False):
        if value and op.returns_views:
            tensors[value] = value.layout.empty(device).copy_(tensor)
        elif value:
            tensors[value] = conform(tensor, value.layout)


def _argument(item: Any, tensors: Tensors) -> Any:
    kind = type(item)
    if kind is Ref:
        return view(item, tensors)
    if kind is TensorLayout:  # only its shape is used, as by `zeros_like`
        return item.empty("meta")
    if kind is list or kind is tuple:
        return [part if type(part) is int else _argument(part, tensors) for part in item]
    if kind is Formula:
        return number_of(item, *(tensors[value] for value in item.items.values()))
    return item

"""Ops whose CPU and CUDA kernels disagree, called so that any device can take any other's results."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from laplacer.sources.tracing.aten_calls import aten
from laplacer.sources.tracing.program import Program, Ref

_NORMS = ("native_layer_norm", "native_batch_norm")


def with_wide_statistics(program: Program) -> Program:
    """CUDA keeps a 16-bit norm's statistics in float32. The trace, like the CPU, may not."""
    results = (value for op in program.ops if op.kind in _NORMS for value in op.results[1:])
    narrow = {value for value in results if value and value.layout.dtype.itemsize == 2}
    for value in narrow:
        value.layout = value.layout._replace(dtype=torch.float32)

    def widened(item: Any) -> Any:
        is_narrow = isinstance(item, Ref) and item.value in narrow
        return replace(item, layout=item.layout._replace(dtype=torch.float32)) if is_narrow else item

    for op in program.ops if narrow else ():
        op.args = tuple(map(widened, op.args))
    return program


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize == 2 else tensor


def _as_kernel_wants(statistics: tuple[Any, ...], values: Tensor, *state: Tensor | None) -> list[Any]:
    """The CPU's kernels want them in the dtype of the weights, or without any in that of the values."""
    like = next((tensor for tensor in state if tensor is not None), values)
    return [
        each if each is None else _wide(each) if values.is_cuda else each.to(like.dtype)
        for each in statistics
    ]


def _layer_norm(*args: Any) -> tuple[Tensor, ...]:
    output, *statistics = aten.native_layer_norm.default(*args)
    return output, *map(_wide, statistics)


def _layer_norm_backward(*args: Any) -> Any:
    statistics = _as_kernel_wants(args[3:5], args[1], *args[5:7])
    return aten.native_layer_norm_backward.default(*args[:3], *statistics, *args[5:])


def _batch_norm(*args: Any) -> tuple[Tensor, ...]:
    """In evaluation only CUDA returns statistics, and its backward pass does without them."""
    output, *statistics = aten.native_batch_norm.default(*args)
    return output, *(_wide(each if args[5] else each[:0]) for each in statistics)


def _batch_norm_backward(*args: Any) -> Any:
    statistics = _as_kernel_wants(args[5:7], args[1], *args[2:5])
    return aten.native_batch_norm_backward.default(*args[:5], *statistics, *args[7:])


def _in_rows_on_cuda(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Only the CPU's group norm takes its first `count` tensors with the channels last."""

    def call(*args: Any) -> Any:
        leading = (tensor.contiguous() if tensor.is_cuda else tensor for tensor in args[:count])
        return function(*leading, *args[count:])

    return call


def _log_sigmoid(values: Tensor) -> tuple[Tensor, Tensor]:
    """The CPU's backward pass needs this buffer, which CUDA leaves empty."""
    output, buffer = aten.log_sigmoid_forward.default(values)
    return output, values.abs().neg_().exp_() if values.is_cuda else buffer


PORTABLE: dict[str, Callable[..., Any]] = {  # by the op's kind
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "native_group_norm": _in_rows_on_cuda(aten.native_group_norm.default, 1),
    "native_group_norm_backward": _in_rows_on_cuda(aten.native_group_norm_backward.default, 2),
    "log_sigmoid_forward": _log_sigmoid,
}

"""Ops whose CPU and CUDA kernels disagree, called so that each device gives and takes what was traced."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacer.sources.tracing.aten_calls import aten, aten_op
from laplacer.sources.tracing.program import Op, TensorLayout
from laplacer.sources.tracing.replay import conform
from laplacer.sources.tracing.torch_internals import batch_norm_backward_by_backend, batch_norm_by_backend

_BACKEND = "laplacer_backend"  # an attribute of a batch norm's saved mean


def function_on(device: torch.device, op: Op) -> Any:
    """What to call for the op. It is the traced function itself wherever that will do."""
    if getattr(op.function, "namespace", "") != "aten":
        return op.function
    if device.type == "cuda" and op.kind in _ON_GPUS:
        return _ON_GPUS[op.kind]
    if op.kind in _IN_16_BITS and _has_16_bits(op):
        return _IN_16_BITS[op.kind]
    return _ALWAYS.get(op.kind, op.function)


def _has_16_bits(op: Op) -> bool:
    tensors = [*(ref.layout for ref in op.refs()), *(value.layout for value in op.outputs())]
    return any(layout.dtype.itemsize == 2 for layout in tensors)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize == 2 else tensor


def _as_kernel_wants(statistics: tuple[Any, ...], values: Tensor, *state: Tensor | None) -> list[Any]:
    """Cast a norm's saved statistics for its backward kernel.

    CUDA's takes float32. The CPU's takes the dtype of the weights, or without weights that of the values.
    """
    like = next((tensor for tensor in state if tensor is not None), values)
    return [
        each if each is None else _wide(each) if values.is_cuda else each.to(like.dtype)
        for each in statistics
    ]


def _layer_norm(*args: Any) -> tuple[Tensor, ...]:
    output, *statistics = torch.native_layer_norm(*args)
    return output, *map(_wide, statistics)


def _layer_norm_backward(*args: Any) -> Any:
    statistics = _as_kernel_wants(args[3:5], args[1], *args[5:7])
    return aten.native_layer_norm_backward.default(*args[:3], *statistics, *args[5:])


def _batch_norm(*args: Any) -> tuple[Tensor, ...]:
    output, *statistics = torch.native_batch_norm(*args)
    return output, *map(_wide, statistics)


def _batch_norm_on_gpu(*args: Any) -> tuple[Tensor, ...]:
    """PyTorch chooses between cuDNN and its own kernel, as it does for `nn.BatchNorm2d`.

    Its choice and cuDNN's reserve space travel to the backward op with the saved mean.
    """
    arguments: list[Any] = [*args, torch.backends.cudnn.enabled]
    output, mean, inverse_std, reserve, backend = batch_norm_by_backend(*arguments)
    if not args[5]:  # in evaluation the trace has no statistics, and the backward pass does without them
        none = output.new_empty(0, dtype=torch.promote_types(output.dtype, torch.float32))
        return output, none, none
    if backend:
        setattr(mean, _BACKEND, (backend, reserve, output.stride()))
    return output, mean, inverse_std


def _batch_norm_backward_on_gpu(*args: Any) -> Any:
    """Statistics that came from another device go to PyTorch's own kernel, which takes the same ones."""
    if (chosen := getattr(args[5], _BACKEND, None)) is None:
        return _batch_norm_backward(*args)
    (backend, reserve, strides), (gradient, values) = chosen, args[:2]
    values = conform(values, TensorLayout(tuple(values.shape), strides, values.dtype))  # as cuDNN got them
    return batch_norm_backward_by_backend(backend, values, gradient, *args[2:], reserve)


def saved_mean(function: Any, args: Sequence[Any]) -> Tensor:
    """The mean among the `args` of a batch norm's backward `function`, as a forward pass would save it."""
    values, weight, _, _, mean, _, is_training, epsilon = args[1:9]
    if function is not _batch_norm_backward_on_gpu or not is_training:
        return mean
    return _batch_norm_on_gpu(values, weight, weight, None, None, True, 0.0, epsilon)[1]


def _batch_norm_backward(*args: Any) -> Any:
    statistics = _as_kernel_wants(args[5:7], args[1], *args[2:5])
    return aten.native_batch_norm_backward.default(*args[:5], *statistics, *args[7:])


def _rms_norm_backward(*args: Any) -> Any:
    """Only CUDA has this kernel, so other devices use the formula."""
    gradient, values, shape, inverse_rms, weight, _ = args
    if values.is_cuda:
        return aten_op("_fused_rms_norm_backward")(*args)
    normalized, scaled = values * inverse_rms, _wide(gradient) * (1 if weight is None else weight)
    along_output = (scaled * normalized).mean(tuple(range(-len(shape), 0)), keepdim=True)
    for_values = (scaled - normalized * along_output) * inverse_rms
    return for_values.to(values.dtype), (gradient * normalized).sum_to_size(shape).to(values.dtype)


def _log_sigmoid_backward(gradient: Tensor, values: Tensor, _: None) -> Tensor:
    """Only the CPU's kernel reads a buffer from the forward pass, so the trace keeps none."""
    buffer = values.new_empty(0) if values.is_cuda else values.abs().neg_().exp_()
    return aten.log_sigmoid_backward.default(gradient, values, buffer)


def _softmax(function: Any, values: Tensor, dim: int, widens: bool) -> Tensor:
    """Only CUDA's kernels go from float16 to float32, and back in the backward pass."""
    if widens and not values.is_cuda:
        return function(values.float(), dim, False)
    return function(values, dim, widens)


def _softmax_backward(
    function: Any, gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    return function(gradient, output, dim, dtype if output.is_cuda else output.dtype).to(dtype)


Functions = dict[str, Callable[..., Any]]  # by the op's kind
_ON_GPUS: Functions = {
    "native_batch_norm": _batch_norm_on_gpu,
    "native_batch_norm_backward": _batch_norm_backward_on_gpu,
}
# A trace makes each piece a value of its own. These copy all the pieces in one call.
COPYING_SPLITS: Functions = {
    "unsafe_split": aten.split_copy.Tensor,
    "unsafe_split_with_sizes": aten.split_with_sizes_copy.default,
}
_ALWAYS: Functions = {
    "_fused_rms_norm_backward": _rms_norm_backward,
    "log_sigmoid_backward": _log_sigmoid_backward,
}
_ALWAYS |= COPYING_SPLITS
_IN_16_BITS: Functions = {
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    **{kind: partial(_softmax, aten_op(kind)) for kind in ("_softmax", "_log_softmax")},
    **{
        kind: partial(_softmax_backward, aten_op(kind))
        for kind in ("_softmax_backward_data", "_log_softmax_backward_data")
    },
}

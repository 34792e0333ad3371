"""Tracing `rms_norm` as CUDA's one kernel. The CPU's takes six ops, and saves a float32 copy of its input."""

from typing import Any

import torch
from torch import Tensor

from laplacer.sources.tracing.aten_calls import aten, aten_op
from laplacer.sources.tracing.recorder import Recorder

FORWARD, BACKWARD = "_fused_rms_norm", "_fused_rms_norm_backward"


def traced_rms_norm(
    recorder: Recorder, tensor: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    is_alike = weight is None or (weight.dtype, weight.shape) == (tensor.dtype, tuple(shape))
    if not (is_alike and tensor.is_floating_point() and tensor.shape[-len(shape) :] == tuple(shape)):
        return aten.rms_norm.default.decompose(tensor, shape, weight, eps)
    return _FusedRmsNorm.apply(recorder, tensor.contiguous(), list(shape), weight, eps)


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recorder: Recorder, *arguments: Any) -> Any:
        tensor, shape, weight, _ = arguments
        with recorder.paused():
            rows = *tensor.shape[: -len(shape)], *[1] * len(shape)
            inverse_rms = tensor.new_empty(rows, dtype=torch.promote_types(tensor.dtype, torch.float32))
            results = torch.empty_like(tensor), inverse_rms
        output, inverse_rms = recorder.record(FORWARD, aten_op(FORWARD), arguments, {}, results)
        context.recorder, context.shape = recorder, shape
        context.save_for_backward(tensor, inverse_rms, weight)
        return output

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> Any:
        (tensor, inverse_rms, weight), recorder = context.saved_tensors, context.recorder
        wanted = list(context.needs_input_grad[1::2])
        with recorder.paused():
            pairs = zip((tensor, weight), wanted, strict=True)
            results = [torch.empty_like(each) if is_wanted else None for each, is_wanted in pairs]
        arguments = *gradient, tensor, context.shape, inverse_rms, weight, wanted
        for_tensor, for_weight = recorder.record(BACKWARD, aten_op(BACKWARD), arguments, {}, results)
        return None, for_tensor, None, for_weight, None

"""Keeping a trace free of choices that PyTorch makes for the CPU alone."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from laplacer.sources.tracing.recorder import Recorder
from laplacer.sources.tracing.torch_internals import (
    FakeTensor,
    constants_made_on_cpu,
    scoped_library,
    unsafe_view,
    without_mkldnn,
    without_value_checks,
)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """Fused attention, by whichever kernel the tensors' device prefers."""
    return scaled_dot_product_attention(query, key, value, mask, **options)


def attention_backward(gradient: Tensor, *inputs: Any, **options: Any) -> tuple[Tensor, ...]:
    """Each fused kernel saves something else for its backward pass, so run the forward pass again."""
    with torch.enable_grad():
        query, key, value = (tensor.detach().requires_grad_() for tensor in inputs[:3])
        output = attention(query, key, value, inputs[3], **options)
        return torch.autograd.grad(output, (query, key, value), gradient)


def _heads_inside(like: Tensor, width: int) -> Tensor:
    """(batch, heads, length, width), laid out as the fused kernels return it."""
    batch, heads, length, _ = like.shape
    strides = (length * heads * width, width, heads * width, 1)
    return torch.empty_strided((batch, heads, length, width), strides, dtype=like.dtype, device="cpu")


class _RecordedAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recorder: Recorder, options: dict[str, Any], *inputs: Any) -> Any:
        context.recorder, context.options = recorder, options
        context.save_for_backward(*inputs)
        with recorder.paused():
            output = _heads_inside(inputs[0], inputs[2].shape[-1])
        return recorder.record("attention", attention, inputs, options, output)

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> Any:
        inputs, recorder = context.saved_tensors, context.recorder
        with recorder.paused():
            results = tuple(_heads_inside(tensor, tensor.shape[-1]) for tensor in inputs[:3])
        arguments = (*gradient, *inputs)
        results = recorder.record(
            "attention_backward", attention_backward, arguments, context.options, results
        )
        return None, None, *results, None


def _dropout(tensor: Tensor, probability: float, train: bool) -> Tensor:
    """One op that keeps a byte per element, as on CUDA. The CPU's own takes four ops."""
    return torch.native_dropout(tensor, probability, True)[0] if train and probability else tensor


def _linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Always one product with its bias. PyTorch's own splits them by strides, which the batch size sways."""
    if bias is None or (weight.dim(), bias.dim()) != (2, 1):
        return torch.ops.aten.linear.default.decompose(tensor, weight, bias)
    rows = tensor.reshape(-1, tensor.shape[-1])
    return unsafe_view(torch.addmm(bias, rows, weight.t()), (*tensor.shape[:-1], len(weight)))


def _checkpoint(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    """For the reentrant kind, whose backward pass would hand its gradients to `.grad` unseen."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


@contextmanager
def neutral_ops(recorder: Recorder) -> Iterator[None]:
    """While tracing: attention, dropout and linear are one op each, and no CPU-only fast path is taken."""

    def traced_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        inputs = (query, key, value, mask)
        alike = query.dim() == key.dim() == value.dim() == 4 and query.shape[0] == key.shape[0]
        if alike and not dropout and not (mask is not None and mask.requires_grad):
            return _RecordedAttention.apply(recorder, {"is_causal": is_causal, **options}, *inputs)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            composite = torch.ops.aten.scaled_dot_product_attention.default
            return composite.decompose(*inputs, dropout, is_causal, **options)

    def only_when_tracing(name: str, replacement: Any) -> None:
        """Kernels are registered for the whole process, but other threads keep PyTorch's own."""

        def kernel(*args: Any, **kwargs: Any) -> Any:
            tracing = isinstance(args[0], FakeTensor)
            return (replacement if tracing else getattr(torch.ops.aten, name).default.decompose)(
                *args, **kwargs
            )

        library.impl(name, kernel, "AutogradCPU")

    with ExitStack() as stack:
        library = stack.enter_context(scoped_library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):
            only_when_tracing("scaled_dot_product_attention", traced_attention)
            only_when_tracing("dropout", _dropout)
            only_when_tracing("linear", _linear)
        stack.enter_context(without_mkldnn())
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(constants_made_on_cpu())
        stack.enter_context(without_value_checks())
        stack.enter_context(patch.object(CheckpointFunction, "apply", _checkpoint))
        yield

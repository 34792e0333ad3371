"""Making fake CPU tensors take the kernels and the autocast rules that CUDA's would."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from laplacer.runtime.engines.torch_internals import efficient_attention, flash_attention
from laplacer.sources.tracing import capture
from laplacer.sources.tracing.aten_calls import aten, aten_op
from laplacer.sources.tracing.attention import EFFICIENT, FLASH, cuda_kernel, mask_as_bias, unfused_attention
from laplacer.sources.tracing.autocast import autocast_rules
from laplacer.sources.tracing.neutral_ops import cuda_dropout, cuda_softmax
from laplacer.sources.tracing.torch_internals import FakeTensor, scoped_library, without_mkldnn


@contextmanager
def as_on_cuda(rules: str) -> Iterator[None]:
    """Give fake tensors CUDA's kernels. These are taken away during a trace, which registers its own."""
    with ExitStack() as kernels:

        def record(*args: Any) -> Any:
            kernels.close()
            try:
                return original(*args)
            finally:
                kernels.enter_context(_kernels(rules))

        original = capture.record_call
        kernels.enter_context(_kernels(rules))
        with patch.object(capture, "record_call", record):
            yield


@contextmanager
def _kernels(rules: str) -> Iterator[None]:
    replacements: dict[str, Callable[..., Tensor]] = {
        "scaled_dot_product_attention": _attention,
        "dropout": cuda_dropout,
        "rms_norm": _rms_norm,
        **{f"{name}.int": partial(cuda_softmax, name) for name in ("softmax", "log_softmax")},
    }
    with (
        scoped_library("aten", "IMPL") as library,
        without_mkldnn(),
        autocast_rules(rules, lambda _: None, {}),
    ):
        with warnings.catch_warnings(action="ignore"):
            for name, replacement in replacements.items():
                library.impl(name, partial(_if_fake, replacement, aten_op(name).decompose), "AutogradCPU")
        yield


def _if_fake(
    replacement: Callable[..., Tensor], own: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Any:
    return (replacement if isinstance(args[0], FakeTensor) else own)(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    kernel = cuda_kernel(query, key, value, mask, is_causal, options.get("enable_gqa", False))
    if kernel == FLASH:
        return flash_attention(query, key, value, dropout_p, is_causal)[0]
    if kernel == EFFICIENT and query.shape[1] == key.shape[1]:  # it takes no grouped heads
        bias = None if mask is None else mask_as_bias(mask, query, key).expand(*query.shape[:3], key.shape[2])
        return efficient_attention(query, key, value, bias, torch.is_grad_enabled(), dropout_p, is_causal)[0]
    return unfused_attention(query, key, value, mask, dropout_p, is_causal, **options)


def _rms_norm(tensor: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if weight is not None and weight.dtype != tensor.dtype:
        return aten.rms_norm.default.decompose(tensor, shape, weight, eps)
    return _FusedRmsNorm.apply(tensor.contiguous(), weight, len(shape))


class _FusedRmsNorm(torch.autograd.Function):
    """Allocates and saves what CUDA's kernel does, and computes nothing."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, weight: Tensor | None, dims: int) -> Tensor:
        context.save_for_backward(tensor, weight, tensor.new_empty(tensor.shape[:-dims], dtype=torch.float32))
        return torch.empty_like(tensor)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> Any:
        pairs = zip(context.saved_tensors[:2], context.needs_input_grad, strict=False)
        return *(torch.empty_like(each) if is_wanted else None for each, is_wanted in pairs), None

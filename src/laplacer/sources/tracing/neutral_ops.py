"""Keeping a trace free of choices that PyTorch makes for the CPU alone."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from laplacer.problem.earlier_plans import RECURRENT
from laplacer.sources.tracing.aten_calls import aten, aten_op
from laplacer.sources.tracing.attention import EFFICIENT, FLASH, MATH, traced_attention
from laplacer.sources.tracing.recorder import Recorder
from laplacer.sources.tracing.recurrent import traced_recurrence
from laplacer.sources.tracing.rms_norm import traced_rms_norm
from laplacer.sources.tracing.torch_internals import (
    FakeTensor,
    composite_kernel,
    constants_made_on_cpu,
    scoped_library,
    unsafe_view,
    without_mkldnn,
    without_value_checks,
)


def cuda_dropout(tensor: Tensor, probability: float, train: bool) -> Tensor:
    """One op that keeps a byte per element, as on CUDA. The CPU's own takes four ops."""
    return torch.native_dropout(tensor, probability, True)[0] if train and probability else tensor


def _linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Always one product with its bias. PyTorch's own splits them by strides, which the batch size sways."""
    if bias is None or (weight.dim(), bias.dim()) != (2, 1):
        return aten.linear.default.decompose(tensor, weight, bias)
    rows = tensor.reshape(-1, tensor.shape[-1])
    return unsafe_view(torch.addmm(bias, rows, weight.t()), (*tensor.shape[:-1], len(weight)))


def _group_norm(tensor: Tensor, *args: Any) -> Tensor:
    """Only the CPU's kernel takes the channels last."""
    return aten.group_norm.default.decompose(tensor.contiguous(), *args)


def cuda_softmax(name: str, tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """CUDA's kernel makes float32 from float16 without a copy of its input."""
    if (tensor.dtype, dtype) == (torch.float16, torch.float32):
        return aten_op(f"_{name}")(tensor, dim, True)
    return aten_op(f"{name}.int").decompose(tensor, dim, dtype)


def _checkpoint(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    """Stands in for a reentrant checkpoint, whose backward pass would fill `.grad` unseen."""
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


@contextmanager
def neutral_ops(recorder: Recorder) -> Iterator[None]:
    """While tracing: composite ops come apart as on CUDA, and no CPU-only fast path is taken."""

    def only_when_tracing(name: str, replacement: Any, usual: Any = None) -> None:
        """Kernels are registered for the whole process, but other threads keep PyTorch's own."""

        def kernel(*args: Any, **kwargs: Any) -> Any:
            tracing = isinstance(args[0], FakeTensor)
            return (replacement if tracing else usual or aten_op(name).decompose)(*args, **kwargs)

        library.impl(name, kernel, "AutogradCPU")

    with ExitStack() as stack:
        library = stack.enter_context(scoped_library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):
            only_when_tracing("scaled_dot_product_attention", partial(traced_attention, recorder))
            only_when_tracing("dropout", cuda_dropout)
            only_when_tracing("linear", _linear)
            only_when_tracing("rms_norm", partial(traced_rms_norm, recorder))
            only_when_tracing("group_norm", _group_norm)
            for name in RECURRENT:
                usual = composite_kernel(aten_op(f"{name}.input"))
                only_when_tracing(f"{name}.input", partial(traced_recurrence, recorder, name), usual)
            for name in ("softmax", "log_softmax"):
                only_when_tracing(f"{name}.int", partial(cuda_softmax, name))
        # Only a choice of kernels inside `forward` is the model's own.
        stack.enter_context(sdpa_kernel([FLASH, EFFICIENT, MATH, SDPBackend.CUDNN_ATTENTION]))
        stack.enter_context(without_mkldnn())
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(constants_made_on_cpu())
        stack.enter_context(without_value_checks())
        stack.enter_context(patch.object(CheckpointFunction, "apply", _checkpoint))
        yield

"""Tracing `scaled_dot_product_attention` as a GPU from Ampere on runs it: fused wherever a kernel fits."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn.attention import SDPBackend, sdpa_kernel

from laplacer.sources.tracing.aten_calls import aten
from laplacer.sources.tracing.attention_kernels import attention, attention_backward
from laplacer.sources.tracing.program import Program
from laplacer.sources.tracing.recorder import Recorder

FLASH, EFFICIENT, MATH = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
_WIDEST_FLASH_HEAD = 256
_HEAD_ALIGNMENT_BYTES, _MASK_ALIGNMENT = 16, 8  # of the memory-efficient kernel


def traced_attention(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    kernel = cuda_kernel(query, key, value, mask, is_causal, options.get("enable_gqa", False))
    if kernel == MATH:
        return unfused_attention(query, key, value, mask, dropout_p, is_causal, **options)
    first = len(recorder.ops)
    inputs = [query, key, value, mask if mask is None else mask_as_bias(mask, query, key)]
    trained = [torch.is_grad_enabled() and each is not None and each.requires_grad for each in inputs]
    options |= {"is_causal": is_causal, "dropout_p": dropout_p}
    options["gradients"] = 4 if trained[3] else 3 * any(trained)
    output = _FusedAttention.apply(recorder, kernel, options, *inputs)
    for op in recorder.ops[first:-1]:  # the bias is made where it is used, as it is larger than the mask
        op.follows = op.follows or recorder.ops[-1]
    return output


def unfused_attention(*args: Any, **options: Any) -> Tensor:
    """Attention as plain ops, which is how PyTorch runs it where no fused kernel fits."""
    with sdpa_kernel(MATH):
        return aten.scaled_dot_product_attention.default.decompose(*args, **options)


def cuda_kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, enable_gqa: bool
) -> SDPBackend:
    """The kernel that CUDA would choose.

    It follows `can_use_flash_attention` and `can_use_mem_efficient_attention` in ATen.
    """
    if not _is_fusable(query, key, value, mask, enable_gqa):
        return MATH
    widths = query.shape[-1], value.shape[-1]
    fits_flash = mask is None and query.itemsize == 2 and widths[0] == widths[1] <= _WIDEST_FLASH_HEAD
    is_square = statically_known_true(query.shape[2] == key.shape[2])
    if cuda.flash_sdp_enabled() and fits_flash and (is_square or not is_causal):
        return FLASH
    is_aligned = all(width * query.itemsize % _HEAD_ALIGNMENT_BYTES == 0 for width in widths)
    # Where the model rules the math path out, as it does to ask for cuDNN, some fused kernel runs.
    is_fused = (cuda.mem_efficient_sdp_enabled() and is_aligned) or not cuda.math_sdp_enabled()
    return EFFICIENT if is_fused else MATH


def _is_fusable(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    tensors = query, key, value
    if any(each.dim() != 4 or each.dtype != query.dtype for each in tensors):
        return False
    heads, shared_heads = query.shape[1], key.shape[1]
    return (
        query.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and not any(statically_known_true(each.numel() == 0) for each in tensors)
        and all(each is None or each.stride()[-1:] == (1,) for each in (*tensors, mask))
        and query.shape[0] == key.shape[0] == value.shape[0]
        and query.shape[-1] == key.shape[-1]
        and shared_heads == value.shape[1]
        and (heads % shared_heads == 0 if enable_gqa else heads == shared_heads)
    )


def mask_as_bias(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The mask as the kernel takes it: added to the scores, and with aligned rows. That may be a copy."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=query.dtype, device="cpu"))
    rows = zip(mask.shape[:-1], mask.stride(), strict=False)
    if any(statically_known_true((size > 1) & (stride % _MASK_ALIGNMENT != 0)) for size, stride in rows):
        length = mask.shape[-1]
        mask = torch.constant_pad_nd(mask, (0, -length % _MASK_ALIGNMENT))[..., :length]
    # A trained mask gets a gradient for each score, which autograd then sums.
    return mask.expand(*query.shape[:3], key.shape[2]) if mask.requires_grad else mask


def _result(kernel: SDPBackend, like: Tensor, width: int) -> Tensor:
    """An empty (batch, heads, length, width) tensor, laid out as the kernel returns it."""
    if kernel == FLASH:
        return torch.empty_like(like)
    batch, heads, length, _ = like.shape
    strides = (length * heads * width, width, heads * width, 1)
    return torch.empty_strided((batch, heads, length, width), strides, dtype=like.dtype, device="cpu")


class _FusedAttention(torch.autograd.Function):
    """Saves what CUDA's kernels save: the inputs, the output, and a log-sum-exp for each query."""

    @staticmethod
    def forward(context: Any, recorder: Recorder, kernel: SDPBackend, options: Any, *inputs: Any) -> Any:
        query, _, value, _ = inputs
        with recorder.paused():
            output = _result(kernel, query, value.shape[-1])
            log_sum_exp = query.new_empty(query.shape[:3], dtype=torch.float32)
        results = recorder.record("attention", attention, inputs, options, (output, log_sum_exp))
        context.recorder, context.kernel, context.op = recorder, kernel, recorder.ops[-1]
        context.save_for_backward(*inputs, *results)
        return results[0]

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> Any:
        saved, recorder, forward = context.saved_tensors, context.recorder, context.op
        with recorder.paused():
            results = [_result(context.kernel, tensor, tensor.shape[-1]) for tensor in saved[:3]]
            results += [mask.new_empty(mask.shape) for mask in saved[3 : forward.kwargs["gradients"]]]
        arguments, replays = (*gradient, *saved), forward if forward.is_random else None
        results = recorder.record(
            "attention_backward", attention_backward, arguments, forward.kwargs, results, replays=replays
        )
        return None, None, None, *results, *[None] * (4 - len(results))


def has_grouped_heads_without_flash(program: Program) -> bool:
    """Whether the program has attention that `apply` keeps fused, and that torch 2.13 by itself does not."""
    calls = (op.args for op in program.ops if op.kind == "attention")
    return any(
        query.layout.shape[1] != key.layout.shape[1] and (mask or query.layout.dtype.itemsize > 2)
        for query, key, _, mask in calls
    )

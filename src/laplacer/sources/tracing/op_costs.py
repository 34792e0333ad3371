"""The FLOPs of one op. A multiply-add is two."""

# torch.utils.flop_counter would give other figures. It counts a grouped convolution's weight gradient as if
# it had one group, and causal attention in full. It has no formula for `mv`, `dot` or pointwise ops.

import math
from functools import cache

import torch

from laplacer.problem.earlier_plans import RECURRENT
from laplacer.sources.tracing.program import ACCUMULATE, Op


def _words(text: str) -> set[str]:
    return set(text.split())


_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addbmm", "addmv", "_int_mm", "_scaled_mm"}
# These read only the entries that they return.
LOOKUPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward", "nll_loss2d_forward"}
_MOVES = LOOKUPS | _words(
    "_to_copy clone copy cat stack repeat flip roll tril triu constant_pad_nd slice_backward select_backward "
    "unsafe_split unsafe_split_with_sizes arange linspace eye full zeros ones empty empty_strided fill zero "
    "scalar_tensor empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones "
    "new_full view view_as_real view_as_complex _conj pixel_shuffle pixel_unshuffle im2col item"
)
# Rough FLOPs per element of the largest tensor, by a part of the op's name. Memory bounds all of these.
_PER_ELEMENT = {"_norm": 8, "softmax": 5, "dropout": 2, "pool": 2, "upsample": 4, "loss": 2, "_pad": 0}
_PER_ELEMENT |= dict.fromkeys(("scatter", "index_", "embedding_", "masked_", "rand", "bernoulli"), 1)
_ONE_PER_ELEMENT = _words(
    "sum mean var var_mean std prod max min amax amin argmax argmin any all cumsum cumprod where histc "
    "floor_divide gelu hardswish hardsigmoid hardtanh leaky_relu elu softplus mish glu log_sigmoid_forward "
    "log_sigmoid _prelu_kernel normal uniform"
)


def flops(op: Op) -> float | None:
    """The op's FLOPs, or `None` if there is no formula. Its time then comes from its bytes alone."""
    kind, shapes = op.kind.removesuffix("_"), [ref.layout.shape for ref in op.refs()]
    results = [value.layout for value in op.outputs()]
    if kind in _PRODUCTS:
        left, right = shapes[1:3] if "add" in kind else shapes[:2]
        return 2 * math.prod(left) * (right[-1] if len(right) > 1 else 1)
    if kind == "grouped_mm_fallback_backward":  # transformers' own op for experts: both gradients at once
        return 2 * len(results) * math.prod(shapes[0]) * shapes[1][-1]  # frozen experts need only one
    if kind in ("_grouped_mm", "grouped_mm_fallback"):
        left, right = shapes[:2]  # a 3-D left operand shares the columns of a 2-D right one out
        return 2 * math.prod(left[-len(right) :]) * right[-1]
    if kind == "convolution":
        return _convolution(shapes[0] if op.args[6] else results[0].shape, shapes[1])
    if kind == "convolution_backward":
        return _convolution(shapes[1] if op.args[7] else shapes[0], shapes[2]) * sum(op.args[10][:2])
    if kind == "attention":
        return _attention(shapes[:3], op.kwargs["is_causal"])
    if kind == "attention_backward":  # the scores again, and two gradients for each of the two products
        return 2.5 * _attention(shapes[1:4], op.kwargs["is_causal"])
    if "layer" in op.kwargs and kind.removesuffix("_backward") in RECURRENT:  # each matrix, at each step
        weights = sum(math.prod(shape) for shape in shapes if len(shape) == 2)
        is_backward = "backward" in kind
        return (4 if is_backward else 2) * math.prod(op.args[is_backward][0].layout.shape[:2]) * weights
    if kind in _MOVES:
        return 0
    elements = max([*map(math.prod, shapes), *(layout.numel for layout in results)], default=0)
    if _is_pointwise(kind) or kind.removesuffix("_backward") in _ONE_PER_ELEMENT or kind == ACCUMULATE:
        return elements
    return next((rate * elements for part, rate in _PER_ELEMENT.items() if part in kind), None)


@cache
def _is_pointwise(kind: str) -> bool:
    packet = getattr(torch.ops.aten, kind, None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _convolution(output: tuple[int, ...], weight: tuple[int, ...]) -> float:
    return 2 * math.prod(output) * math.prod(weight[1:])


def _attention(shapes: list[tuple[int, ...]], is_causal: bool) -> float:
    query, key, value = shapes
    scores = math.prod(query[:-1]) * key[-2]
    return 2 * scores * (query[-1] + value[-1]) / (2 if is_causal else 1)


def is_half(op: Op) -> bool:
    dtypes = [ref.layout.dtype for ref in op.refs() if ref.layout.dtype.is_floating_point]
    return bool(dtypes) and dtypes[0].itemsize <= 2

"""The kernels of the ops that memory bounds: pointwise ops, reductions, norms, pooling and lookups."""

import math
from functools import cache

from laplacer.cost.gpu.kernels import Kernel, Stream
from laplacer.problem.op_sizes import Operand, OpSizes

# ruff: noqa: SIM905

# `accumulate_grad` hands a tensor over to `.grad`. `estimate` charges the addition, where there is one.
WITHOUT_KERNEL = set(
    "accumulate_grad empty empty_like empty_strided new_empty new_empty_strided view view_as_real "
    "view_as_complex _conj unsafe_split unsafe_split_with_sizes".split()
)
# An op's family: by its name, else by the first of `_BY_PART` that is in its name, else "pointwise".
_BY_NAME = {
    name: family
    for family, names in {
        "reduction": "sum mean var var_mean std prod max min amax amin argmax argmin any all norm logsumexp "
        "linalg_vector_norm mv addmv dot globalaveragepool globalmaxpool",
        "lookup": "embedding index index_select gather gatherelements gathernd nll_loss_forward roll flip",
        "scatter": "embedding_dense_backward index_put index_add index_copy cumsum cumprod histc",
        "sort": "sort topk argsort",
        "concatenation": "cat stack concat constant_pad_nd pad",
        "transposition": "transpose",
    }.items()
    for name in names.split()
}
_BY_PART = {
    "softmax": "softmax",
    **dict.fromkeys(("layer_norm", "rms_norm", "layernorm", "rmsnorm"), "layer_norm"),
    **dict.fromkeys(("batch_norm", "batchnorm"), "batch_norm"),
    **dict.fromkeys(("group_norm", "groupnorm", "instancenorm"), "group_norm"),
    "pool": "pool",
    **dict.fromkeys(("upsample", "resize", "grid_sampl", "_pad", "im2col", "col2im", "unfold"), "resampling"),
    "scatter": "scatter",
    "reduce": "reduction",
    **dict.fromkeys(("dropout", "rand", "bernoulli", "normal", "uniform"), "random"),
}
_TRANSCENDENTAL = ("gelu", "silu", "mish", "sigmoid", "erf", "exp", "log", "softplus", "sin", "cos")
_BLOCK_THREADS = 1024
_WARP_ROW, _CACHED_ROW = 1024, 16384  # the longest rows that softmax keeps in registers, and in a cache


@cache
def family_of(op_type: str) -> str:
    name = op_type.casefold().removesuffix("_")
    if name in ("native_dropout_backward", "slice_scatter", "select_scatter"):
        return "pointwise"
    return _BY_NAME.get(name) or next((kind for part, kind in _BY_PART.items() if part in name), "pointwise")


def is_channels_last(tensor: Operand) -> bool:
    return tensor.dim_order[-1:] == (1,)


def stream_kernels(op: OpSizes) -> list[Kernel]:
    tensors = [each for each in (*op.operands, *op.results) if each]
    if op.op_type in WITHOUT_KERNEL or not tensors:
        return []
    family, largest = family_of(op.op_type), max(tensors, key=lambda tensor: tensor.numel)
    backward = "_backward" * ("backward" in op.op_type)
    kernel = Stream(family, _rate_dtype(largest), op.bytes_moved, op.flops, largest.numel)
    if op.op_type.startswith("nll_loss") and backward:  # zeros, but for one entry of each row
        return [kernel._replace(variant="fill")]
    if family == "pointwise":
        return [kernel._replace(variant=_pointwise_variant(op, tensors, largest))]
    if family == "reduction":
        return [_reduction(op, kernel, largest)]
    if family in ("softmax", "layer_norm"):
        return [_over_rows(op, kernel, largest, backward)]
    if family == "batch_norm":
        has_statistics = "_training" * bool(op.attribute("training") and not backward)
        is_planar = _innermost(largest) != 1 - len(largest.shape)
        variant = family + "_channels_last" * (not is_planar) + has_statistics + backward
        planes = math.prod(largest.shape[:2]) * is_planar
        return [kernel._replace(variant=variant, rows=planes)]
    if family == "pool":
        return [_pool(op, kernel, tensors, backward)]
    if family == "lookup":
        return [kernel._replace(elements=sum(result.numel for result in op.results if result))]
    if family == "group_norm":
        rows = largest.shape[0] * op.attribute("group", largest.shape[1])
        return [kernel._replace(variant=family + backward, rows=rows, blocks=rows)]
    if op.op_type == "upsample_bilinear2d" and not is_channels_last(largest):
        # It has a thread for each pixel of one plane, which loops over all samples and channels.
        return [kernel._replace(blocks=math.ceil(math.prod(tensors[-1].shape[2:]) / _BLOCK_THREADS))]
    return [kernel]


def _rate_dtype(tensor: Operand) -> str:
    return tensor.dtype if tensor.dtype in ("float16", "bfloat16", "float64") else "float32"


def _innermost(tensor: Operand) -> int:
    """The dimension that is contiguous in memory, counted from the last."""
    order = tensor.dim_order or range(len(tensor.shape))
    stored = [dim for dim in order if tensor.shape[dim] > 1 and dim not in tensor.broadcast]
    return stored[-1] - len(tensor.shape) if stored else -1


def _pointwise_variant(op: OpSizes, tensors: list[Operand], largest: Operand) -> str:
    """PyTorch has a vectorised kernel only for dense tensors of one shape, layout and dtype."""
    whole = [tensor for tensor in tensors if tensor.numel == largest.numel and not tensor.broadcast]
    if len({_innermost(tensor) for tensor in whole}) > 1:
        return "transposition"
    arrays = [tensor for tensor in tensors if tensor.numel > 1]
    layouts = {(tensor.shape, tensor.dim_order) for tensor in arrays}
    if len(layouts) > 1 or any(tensor.has_gaps or tensor.broadcast for tensor in arrays):
        return "strided"
    if len({tensor.dtype for tensor in arrays} - {"bool"}) > 1:
        return "cast"
    if any(part in op.op_type.casefold() for part in _TRANSCENDENTAL):
        return "activation"
    return "pointwise" if op.operands else "fill"


def _reduction(op: OpSizes, kernel: Stream, input: Operand) -> Stream:
    dims, rank = op.attribute("dim", op.attribute("axes")), max(len(input.shape), 1)
    reduced = {dim % rank - rank for dim in ((dims,) if isinstance(dims, int) else dims or ())}
    if reduced and _innermost(input) not in reduced:
        return kernel._replace(variant="column_reduction")
    return kernel._replace(rows=max((result.numel for result in op.results if result), default=1))


def _over_rows(op: OpSizes, kernel: Stream, input: Operand, backward: str) -> Stream:
    """A row is the work of one warp or one block, so a few long rows leave most of the GPU idle."""
    shape = input.shape or (1,)
    length = math.prod(op.attribute("normalized_shape") or (shape[op.attribute("dim", -1)],))
    variant, rows = kernel.variant, input.numel / length
    if variant == "softmax" and backward:
        variant = "log_softmax" if "log" in op.op_type else variant
    elif variant == "softmax" and length > _WARP_ROW:
        variant = "long_softmax" if length > _CACHED_ROW else "block_softmax"
    return kernel._replace(variant=variant + backward, rows=rows, blocks=rows)


def _pool(op: OpSizes, kernel: Stream, tensors: list[Operand], backward: str) -> Stream:
    """Each entry that is written has a thread, which walks over its window."""
    pooled, window = min(tensor.numel for tensor in tensors), op.attribute("kernel_size")
    reads = pooled * math.prod(window) if isinstance(window, tuple) and len(window) > 1 else kernel.elements
    # CUDA writes the places of the maxima even where nothing reads them.
    unread = 8 * pooled * (op.op_type.endswith("with_indices") and None in op.results)
    rows = kernel.elements if backward else pooled
    return kernel._replace(
        variant=f"pool{backward}", nbytes=kernel.nbytes + unread, elements=reads, rows=rows
    )

"""The sizes of a traced op, in a form that needs no torch."""

from functools import lru_cache

from laplacer.problem.op_sizes import UNKNOWN_BATCH, Operand, OpSizes
from laplacer.problem.op_sizes_file import stored_attributes
from laplacer.sources.tracing.batching.dims import BatchDims
from laplacer.sources.tracing.op_costs import LOOKUPS
from laplacer.sources.tracing.program import Op, Ref, TensorLayout

# The arguments that sway an op's time, by their names in its schema. None of them depends on the batch size.
_ATTRIBUTES = {
    *("stride", "padding", "dilation", "groups", "transposed", "output_mask", "kernel_size"),
    *("is_causal", "dropout_p", "enable_gqa"),
    *("dim", "dims", "normalized_shape", "group", "training", "train", "reduction", "accumulate", "k"),
}
# Attention is recorded as a Python function, which has no schema to name its arguments.
_ATTENTION = ("query", "key", "value", "attn_mask")
_ATTENTION_BACKWARD = ("grad_output", *_ATTENTION, "output", "log_sum_exp")
_ARGUMENT_NAMES = {"attention": _ATTENTION, "attention_backward": _ATTENTION_BACKWARD}


def sizes_of(op: Op, flops: float, batch: BatchDims) -> OpSizes:
    """The op's sizes. The view that an in-place op writes counts as a result too."""
    arguments = op.arguments()
    renamed = {str(place): name for place, name in enumerate(_ARGUMENT_NAMES.get(op.kind, ()))}
    refs = [
        (renamed.get(name, name), item)
        for name, argument in arguments.items()
        for item in (argument if isinstance(argument, list | tuple) else (argument,))
        if isinstance(item, Ref)
    ]
    dims, operands, written = batch.of_operands(op), [], []
    for (name, ref), dim in zip(refs, dims, strict=True):
        operands.append(_operand(ref.layout, dim, name, ref.value.is_state))
        if ref.value in op.rewrites:
            written.append(_operand(ref.layout, dim))
    if op.kind in LOOKUPS:
        operands[0] = operands[0]._replace(is_looked_up=True)
    results = [_operand(value.layout, batch.of_value(value)) if value else None for value in op.results]
    dims += [batch.of_value(value) for value in op.results if value]
    names = () if "strided" in op.kind else arguments.keys() & _ATTRIBUTES  # its `stride` is a tensor's
    attributes = stored_attributes({name: arguments[name] for name in names})
    is_resizable = UNKNOWN_BATCH not in dims
    return OpSizes(op.kind, tuple(operands), (*results, *written), attributes, float(flops), is_resizable)


@lru_cache(maxsize=4096)
def _operand(layout: TensorLayout, batch_dim: int, name: str = "", is_weight: bool = False) -> Operand:
    shape, strides, dtype = layout
    broadcast = tuple(dim for dim, size in enumerate(shape) if size != 1 and not strides[dim])
    # Dimensions that are broadcast or of length 1 have no place in memory, so they stay where they are.
    stored = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    by_stride = sorted(stored, key=lambda dim: -strides[dim])
    moved = dict(zip(stored, by_stride, strict=True))
    operand = Operand(
        shape=shape,
        dtype=str(dtype).removeprefix("torch."),
        bits=8 * dtype.itemsize,
        name=name,
        batch_dim=batch_dim if batch_dim >= 0 else None,
        is_weight=is_weight,
        broadcast=broadcast,
        dim_order=() if stored == by_stride else tuple(moved.get(dim, dim) for dim in range(len(shape))),
    )
    reach = 1 + sum((shape[dim] - 1) * strides[dim] for dim in stored)
    return operand._replace(has_gaps=0 < operand.nbytes < reach * dtype.itemsize)

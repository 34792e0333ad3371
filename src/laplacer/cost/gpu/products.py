"""The kernels of matrix products and of fused attention."""

import math

from laplacer.cost.gpu.kernels import Attention, Kernel, Product, Stream, Target, round_up
from laplacer.problem.earlier_plans import RECURRENT
from laplacer.problem.op_sizes import Operand, OpSizes

# The place of the left matrix among the operands. Capitalised names are ONNX's.
LEFT_OPERAND = dict.fromkeys(("mm", "bmm", "_int_mm", "_scaled_mm", "MatMul", "MatMulInteger", "Gemm"), 0)
LEFT_OPERAND |= dict.fromkeys(("addmm", "baddbmm", "addbmm"), 1)
GROUPED = ("_grouped_mm", "grouped_mm_fallback", "grouped_mm_fallback_backward")
ATTENTION = ("attention", "attention_backward", "Attention")
RECURRENT_LAYERS = (*RECURRENT, *(f"{kind}_backward" for kind in RECURRENT))
_ALIGNMENT_BITS = 128
_WIDEST_FLASH_HEAD, _HEAD_MULTIPLE = 256, 32


def product_kernels(op: OpSizes, target: Target) -> list[Kernel]:
    first = LEFT_OPERAND[op.op_type.removesuffix("_")]
    left, right = op.operands[first : first + 2]
    m, k = (1, *left.shape)[-2:]
    n = right.shape[-1] if len(right.shape) > 1 else 1
    if op.attribute("transA"):
        m, k = k, m
    if op.attribute("transB"):
        n = right.shape[0]
    batch = max(left.numel / (m * k), right.numel / (k * n))
    if len(right.shape) <= 2:  # one matrix serves the whole batch
        batch, m = 1, m * round(batch)
    dtype = target.math_dtype(left.dtype)
    on_tensor_cores = dtype in target.tensor_dtypes
    rows = (_row_length(left), _row_length(right), n)
    is_misaligned = on_tensor_cores and any(row * left.bits % _ALIGNMENT_BITS for row in rows if row > 1)
    variant = ("batched_" if batch > 1 else "") + ("product" if on_tensor_cores else "plain_product")
    return [Product(variant, dtype, op.bytes_moved, op.flops, batch, m, n, k, on_tensor_cores, is_misaligned)]


def _row_length(matrix: Operand) -> int:
    return matrix.shape[matrix.dim_order[-1] if matrix.dim_order else -1]


def grouped_kernels(op: OpSizes, target: Target) -> list[Kernel]:
    """A product for each expert. Tokens are taken to be shared out evenly."""
    tensors = [each for each in (*op.operands, *op.results) if each]
    experts, k, n = next(each.shape for each in (*tensors[1:], tensors[0]) if len(each.shape) == 3)
    dtype, m = target.math_dtype(op.operands[0].dtype), op.flops / (2 * experts * k * n)
    on_tensor_cores = dtype in target.tensor_dtypes
    variant = "batched_product" if on_tensor_cores else "batched_plain_product"
    return [Product(variant, dtype, op.bytes_moved, op.flops, experts, max(m, 1), n, k, on_tensor_cores)]


def recurrent_kernels(op: OpSizes, target: Target) -> list[Kernel]:
    """One product for the inputs of all steps. Then each step has its own, and a pass over the gates.

    The backward pass has the same, and a product for each weight's gradient. Nothing was fitted to cuDNN.
    """
    is_backward = op.op_type.endswith("_backward")
    inputs = [each for each in op.operands if each.name == str(int(is_backward))]
    (steps, batch, _), directions = inputs[0].shape, inputs[1].shape[0]
    matrices = [each for each in inputs if len(each.shape) == 2]
    for_inputs, *for_states = matrices[: len(matrices) // directions]
    dtype = target.math_dtype(for_inputs.dtype, is_convolution=True)  # cuDNN's rule for TF32
    on_tensor_cores, size = dtype in target.tensor_dtypes, for_inputs.bits / 8

    def product(m: float, n: float, k: float) -> Product:
        variant, nbytes = "product" if on_tensor_cores else "plain_product", (m * k + k * n + m * n) * size
        return Product(variant, dtype, nbytes, 2 * m * n * k, 1, m, n, k, on_tensor_cores)

    gates = batch * for_inputs.shape[0]
    step: list[Kernel] = [product(batch, *each.shape) for each in for_states]
    step.append(Stream("pointwise", "float32", 3 * gates * size, gates, gates))
    weights = (for_inputs, *for_states) if is_backward else ()
    whole = [product(each.shape[0], each.shape[1], steps * batch) for each in weights]
    return [product(steps * batch, *for_inputs.shape), *step * steps, *whole] * directions


def attention_kernels(op: OpSizes, target: Target) -> list[Kernel]:
    is_backward = op.op_type == "attention_backward"
    query, key, value = op.operands[is_backward : is_backward + 3]
    widths, has_mask = (query.shape[-1], value.shape[-1]), op.operand("attn_mask") is not None
    is_flash = target.has_flash and query.bits == 16 and not has_mask and max(widths) <= _WIDEST_FLASH_HEAD
    # In float32 the memory-efficient kernel gets its accuracy from three TF32 products, at about that rate.
    dtype = target._replace(tf32=False).math_dtype(query.dtype)
    variant = "flash" if is_flash else "efficient" if dtype in target.tensor_dtypes else "plain_efficient"
    kernel = Attention(
        f"{variant}_attention" + "_backward" * is_backward,
        dtype,
        op.bytes_moved,
        op.flops,
        heads=math.prod(query.shape[:-2]),
        queries=query.shape[-2],
        keys=key.shape[-2],
        width=sum(round_up(width, _HEAD_MULTIPLE) for width in widths),
        products=2.5 if is_backward else 1.0,
        is_causal=bool(op.attribute("is_causal")),
        extras=has_mask + bool(op.attribute("dropout_p")),
    )
    return [kernel]

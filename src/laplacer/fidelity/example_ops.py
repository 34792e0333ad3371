"""The sizes of common ops, as a trace would record them."""

import math
from collections.abc import Sequence

import numpy as np

from laplacer.cost.op_times import op_times
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, floats
from laplacer.problem.op_sizes import Operand, OpSizes, size_columns

Shape = tuple[int, ...]
OVER_ROWS = {
    "softmax": ("_softmax", "_softmax_backward_data"),
    "log_softmax": ("_log_softmax", "_log_softmax_backward_data"),
    "layer_norm": ("native_layer_norm", "native_layer_norm_backward"),
    "group_norm": ("native_group_norm", "native_group_norm_backward"),
}
_BITS = {"float64": 64, "float32": 32, "float16": 16, "bfloat16": 16, "bool": 8, "int64": 64}


def seconds_of(ops: Sequence[OpSizes], cluster: Cluster) -> Floats:
    """Each op's time on the first device, without TF32."""
    graph = Graph(
        op_names=tuple(map(str, range(len(ops)))),
        flops=floats([op.flops for op in ops]),
        bytes_moved=floats([op.bytes_moved for op in ops]),
        half=np.array([op.operands[0].bits == 16 for op in ops]),
        info={"tf32": False},
        **size_columns(ops),
    )
    return op_times(graph, cluster).on(np.zeros(1, int))


def tensor(shape: Shape, dtype: str) -> Operand:
    return Operand(shape, dtype, _BITS[dtype])


def product(batch: int, m: int, n: int, k: int, dtype: str) -> OpSizes:
    name, front = ("bmm", (batch,)) if batch > 1 else ("mm", ())
    left, right, result = (tensor((*front, *sides), dtype) for sides in ((m, k), (k, n), (m, n)))
    return OpSizes(name, (left, right), (result,), flops=2.0 * batch * m * n * k)


def attention(batch: int, length: int, heads: int, shared_heads: int, width: int, dtype: str) -> OpSizes:
    """Causal attention. `shared_heads` is the number of heads of keys and values."""
    query, key = (tensor((batch, count, length, width), dtype) for count in (heads, shared_heads))
    return OpSizes(
        "attention", (query, key, key), (query,), (("is_causal", True),), 2.0 * query.numel * length
    )


def convolution(
    input: Shape, weight: Shape, stride: Sequence[int], padding: Sequence[int], dtype: str
) -> list[OpSizes]:
    """The forward pass, the input's gradient and the weights' gradient."""
    sides = [(input[2 + d] + 2 * padding[d] - weight[2 + d]) // stride[d] + 1 for d in range(len(stride))]
    images, weights, output = (
        tensor(shape, dtype) for shape in (input, weight, (input[0], weight[0], *sides))
    )
    flops, strides = 2.0 * output.numel * math.prod(weight[1:]), ("stride", tuple(stride))
    passes = [OpSizes("convolution", (images, weights), (output,), (strides,), flops)]
    for gradient, mask in ((images, (True, False, False)), (weights, (False, True, False))):
        attributes = ("output_mask", mask), strides
        passes.append(
            OpSizes("convolution_backward", (output, images, weights), (gradient,), attributes, flops)
        )
    return passes


def pointwise(name: str, shape: Shape, dtype: str, inputs: int = 1) -> OpSizes:
    each = tensor(shape, dtype)
    return OpSizes(name, (each,) * inputs, (each,), flops=each.numel)


def dropout(shape: Shape, dtype: str) -> OpSizes:
    op = pointwise("native_dropout", shape, dtype)
    return op._replace(results=(*op.results, tensor(shape, "bool")))


def over_rows(name: str, shape: Shape, dtype: str) -> list[OpSizes]:
    """The forward and the backward op of one of `OVER_ROWS`, along the last dimension."""
    return [pointwise(op_type, shape, dtype, 1 + index) for index, op_type in enumerate(OVER_ROWS[name])]


def cross_entropy(shape: Shape, dtype: str) -> list[OpSizes]:
    """The ops that pass over all logits."""
    forward, backward = over_rows("log_softmax", shape, dtype)
    return [forward, pointwise("nll_loss_backward", shape, dtype), backward]


def embedding(tokens: int, table: Shape, dtype: str) -> OpSizes:
    operands = tensor(table, dtype)._replace(is_looked_up=True), tensor((tokens,), "int64")
    return OpSizes("embedding", operands, (tensor((tokens, table[1]), dtype),))

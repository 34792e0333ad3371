"""The graph that one rank runs for one micro-batch."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from laplacer.lowering.strategies.dataflow import Dataflow
from laplacer.lowering.strategies.layers import Layers
from laplacer.lowering.strategies.tensor_split import TensorSplit
from laplacer.problem import Graph
from laplacer.problem.arrays import floats
from laplacer.problem.microbatches import part_bytes
from laplacer.problem.op_sizes import NO_BATCH, Operand, OpSizes, size_columns

_MATRIX_PRODUCTS = ("mm", "addmm")
_BATCHED_PRODUCTS = ("bmm", "baddbmm")
_BY_WEIGHT = ("state_bytes", "weight_bytes", "gradient_bytes")


def batch_share(graph: Graph, flow: Dataflow, parts: int) -> Graph:
    """The graph on 1 / `parts` of the batch.

    Weights' copies and gradients stay whole, even if no batch dimension was found.
    """
    is_weight_like = (flow.casts_weight | flow.for_weights)[graph.tensor_producer]
    nbytes = np.where(is_weight_like, graph.tensor_bytes, part_bytes(graph, parts))
    batch_dims = np.where(is_weight_like, NO_BATCH, graph.tensor_batch_dim)
    return replace(graph, tensor_bytes=nbytes, tensor_batch_dim=batch_dims, replicas=parts)


def tensor_share(
    graph: Graph, flow: Dataflow, layers: Layers, split: TensorSplit, degree: int, by_position: bool
) -> Graph:
    """The graph of one of `degree` tensor ranks.

    With `by_position`, the ops between the split layers are divided too, by position.
    """
    has_split_weight = np.isin(graph.modules, list(split.width_of))
    between = by_position & flow.is_activation & layers.is_block[layers.of_op] & ~split.on_share
    is_product = np.isin(graph.op_types, _MATRIX_PRODUCTS)
    product_share, feature_share, position_share = (
        cache(_of_product),
        cache(_of_features),
        cache(_of_positions),
    )

    def share_of(op: int, sizes: OpSizes | None) -> OpSizes | None:
        if sizes and has_split_weight[op] and is_product[op]:
            role = "inner" if split.contracts[op] else "outer" if flow.is_linear[op] else "weight"
            return product_share(sizes, degree, role, split.width_of[graph.modules[op]])
        if sizes and has_split_weight[op] and sizes.op_type.startswith("embedding"):
            return _of_table(sizes, degree, split.width_of[graph.modules[op]])
        if sizes and split.on_share[op]:
            return feature_share(sizes, degree)
        return position_share(sizes, degree) if sizes and between[op] else sizes

    shares = [share_of(op, sizes) for op, sizes in enumerate(flow.sizes)]
    pairs = list(zip(shares, flow.sizes, strict=True))
    moved = cache(lambda sizes: sizes.bytes_moved if sizes else 0.0)
    work = floats([1 if share is whole else 1 / degree for share, whole in pairs])
    traffic = floats([moved(share) / moved(whole) if moved(whole) else 1 for share, whole in pairs])
    is_divided = (split.on_share | (between & ~split.gathers))[graph.tensor_producer]
    is_divided |= by_position & layers.is_carried
    nbytes = graph.tensor_bytes * ~split.repeats_cast[graph.tensor_producer]
    # What an op keeps beside weights is the cache of its own heads.
    kept = np.where(has_split_weight | (split.on_share & (graph.weight_bytes == 0)), 1 / degree, 1)
    return replace(
        graph,
        **size_columns(shares),
        **{column: getattr(graph, column) * kept for column in _BY_WEIGHT},
        flops=graph.flops * work,
        bytes_moved=graph.bytes_moved * traffic,
        seconds=graph.seconds * work,
        kind_seconds={kind: seconds * work for kind, seconds in graph.kind_seconds.items()},
        tensor_bytes=nbytes / np.where(is_divided, degree, 1),
    )


def _divided(operand: Operand, dim: int | None, degree: int) -> Operand:
    """The operand with one dimension divided. A length such as a vocabulary's is rounded up."""
    if dim is None:
        return operand
    shape = list(operand.shape)
    shape[dim] = -(-shape[dim] // degree)
    return operand._replace(shape=tuple(shape))


def _each_divided(sizes: OpSizes, degree: int, dim_of: Callable[[Operand], int | None]) -> OpSizes:
    return sizes._replace(
        operands=tuple(_divided(each, dim_of(each), degree) for each in sizes.operands),
        results=tuple(each and _divided(each, dim_of(each), degree) for each in sizes.results),
        flops=sizes.flops / degree,
    )


def _of_product(sizes: OpSizes, degree: int, role: str, width: int) -> OpSizes:
    """One rank's share of an m × k matrix times a k × n one.

    A weight's gradient is split as the weight is.
    """
    *bias, left, right = sizes.operands
    if role == "inner":
        dims: tuple[int | None, ...] = (1, 0, None)
    else:
        dims = (0, None, 0) if role == "weight" and left.shape[0] == width else (None, 1, 1)
    return sizes._replace(
        operands=(*bias, _divided(left, dims[0], degree), _divided(right, dims[1], degree)),
        results=tuple(each and _divided(each, dims[2], degree) for each in sizes.results),
        flops=sizes.flops / degree,
    )


def _of_table(sizes: OpSizes, degree: int, words: int) -> OpSizes:
    """One rank's share of an embedding. Every rank looks up all tokens, in its own rows of the table."""

    def dim_of(operand: Operand) -> int | None:
        return 0 if operand.shape[:1] == (words,) and operand.batch_dim is None else None

    return _each_divided(sizes, degree, dim_of)


def _of_features(sizes: OpSizes, degree: int) -> OpSizes:
    """One rank's share of the features. They come last, unless they have been cut into heads."""

    def dim_of(operand: Operand) -> int | None:
        if len(operand.shape) > 3:
            return next((dim for dim in (1, 2) if operand.shape[dim] % degree == 0), None)
        return None if not operand.shape else 0 if sizes.op_type in _BATCHED_PRODUCTS else -1

    return _each_divided(sizes, degree, dim_of)


def _of_positions(sizes: OpSizes, degree: int) -> OpSizes:
    """One rank's share of the positions. They follow the batch, or are folded into it."""

    def dim_of(operand: Operand) -> int | None:
        return None if operand.is_weight or len(operand.shape) < 2 else int(len(operand.shape) > 2)

    return _each_divided(sizes, degree, dim_of)

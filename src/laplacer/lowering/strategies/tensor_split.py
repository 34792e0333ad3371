"""Tensor parallelism on a graph: which ops work on a share, and after which the ranks add theirs up."""

import math
from dataclasses import dataclass

import numpy as np

from laplacer.lowering.strategies.dataflow import Dataflow
from laplacer.lowering.strategies.layers import Layers
from laplacer.lowering.strategies.linear_pairs import Pair, found_pairs, planned_pairs
from laplacer.problem import Graph
from laplacer.problem.arrays import Bools
from laplacer.problem.op_sizes import Operand

_LEAST_SHARE = 0.25  # of the blocks' weights. If the pairs hold less, splitting them frees too little
_ATTENDS = ("attention", "bmm", "baddbmm")


@dataclass(frozen=True, eq=False)
class TensorSplit:
    """How tensor parallelism splits a graph, at any degree. The arrays have an entry for each op."""

    column: list[str]
    row: list[str]
    embedding: str  # this and the head are split by vocabulary, or else empty
    head: str
    width_of: dict[str, int]  # of each of those modules: the length of the dimension that is split
    on_share: Bools  # its result is split
    contracts: Bools  # it is a linear op from a share to a partial sum
    all_reduces: Bools  # its result is summed over the ranks
    gathers: Bools  # under sequence parallelism its result is put together, for columns to read
    repeats_cast: Bools  # it casts the input of a pair's later columns, which share the first one's copy
    divisor: int  # every degree divides this
    is_planned: bool  # by the model's own `tp_plan`
    doubt: str  # why the model's code may not run on shares; empty if it will


def tensor_split(graph: Graph, flow: Dataflow, layers: Layers) -> TensorSplit | None:
    """The graph's split, or `None` if its blocks have no pairs of linear layers worth splitting."""
    planned = planned_pairs(graph, flow, layers)
    pairs = planned or found_pairs(graph, flow, layers)
    columns = list(dict.fromkeys(op for pair in pairs for op in pair.columns))
    width_of = {graph.modules[op]: _weight(flow, op).shape[1] for op in columns}
    width_of |= {graph.modules[pair.row]: _weight(flow, pair.row).shape[0] for pair in pairs}
    in_blocks = graph.weight_bytes * layers.is_block[layers.of_op]
    if in_blocks[np.isin(graph.modules, list(width_of))].sum() <= _LEAST_SHARE * in_blocks.sum():
        return None
    divisor = math.gcd(*width_of.values(), *_head_counts(graph, flow, pairs))
    embedding, head = _vocabulary_layers(graph, flow, layers)
    for op in {embedding, head} - {-1}:
        width_of[graph.modules[op]] = _weight(flow, head).shape[1]
    on_share, contracts = _shares(graph, flow, set(width_of))
    gathers = np.zeros(graph.num_ops, bool)
    gathers[[source for pair in pairs for source in flow.sources[pair.columns[0]]]] = True
    feeds_columns = np.isin(np.arange(graph.num_ops), [op for each in columns for op in flow.sources[each]])
    all_reduces = _once_for_each_pair(graph, pairs, contracts)
    all_reduces[[embedding] * (embedding >= 0)] = True
    return TensorSplit(
        column=[graph.modules[op] for op in columns],
        row=[graph.modules[pair.row] for pair in pairs],
        embedding=graph.modules[embedding] if embedding >= 0 else "",
        head=graph.modules[head] if head >= 0 else "",
        width_of=width_of,
        on_share=on_share,
        contracts=contracts,
        all_reduces=all_reduces,
        gathers=gathers,
        repeats_cast=feeds_columns & ~gathers & (np.array(graph.op_types) == "_to_copy"),
        divisor=divisor,
        is_planned=bool(planned),
        doubt=layers.shared_weight or ("" if planned else _doubt(graph, flow, pairs)),
    )


def _operands(flow: Dataflow, op: int) -> tuple[Operand, ...]:
    return sizes.operands if (sizes := flow.sizes[op]) else ()


def _weight(flow: Dataflow, op: int) -> Operand:
    """The weight of a forward linear op, as inputs × outputs."""
    return _operands(flow, op)[-1]


def _head_counts(graph: Graph, flow: Dataflow, pairs: list[Pair]) -> set[int]:
    attending = [op for pair in pairs for op in pair.between if graph.op_types[op] in _ATTENDS]
    fused = [op for op in attending if graph.op_types[op] == "attention"]
    stated = graph.info.get("heads") if attending else None
    counts = {count for count in stated if isinstance(count, int)} if isinstance(stated, list) else set()
    return counts | {operand.shape[1] for op in fused for operand in _operands(flow, op)[:2]}


def _vocabulary_layers(graph: Graph, flow: Dataflow, layers: Layers) -> tuple[int, int]:
    """The embedding and the head of a language model with a cross-entropy loss, or else -1 twice."""
    forward = graph.order[~graph.backward[graph.order]]
    first, last = (forward[layers.of_op[forward] == layer].tolist() for layer in (0, layers.count - 1))
    linear = [op for op in last if flow.is_linear[op]]
    losses = [op for op in last if graph.op_types[op] == "nll_loss_forward"]
    if not linear or len(losses) != 1:
        return -1, -1
    words = _weight(flow, linear[-1]).shape[1]
    tables = [op for op in first if graph.op_types[op] == "embedding"]
    tables = [op for op in tables if _operands(flow, op)[0].shape[0] == words]
    return (
        (tables[0], linear[-1]) if tables and _operands(flow, losses[0])[0].shape[-1] == words else (-1, -1)
    )


def _shares(graph: Graph, flow: Dataflow, modules: set[str]) -> tuple[Bools, Bools]:
    """Which ops give a share, and which turn a share into a partial sum.

    In both passes, a product with a split weight turns a whole tensor into a share, and a share into a sum.
    """
    on_share, contracts = [False] * graph.num_ops, np.zeros(graph.num_ops, bool)
    for op in graph.order.tolist():
        reads_share, kind = any(on_share[source] for source in flow.sources[op]), graph.op_types[op]
        if graph.modules[op] in modules and flow.is_linear[op]:
            on_share[op], contracts[op] = not reads_share, reads_share
        elif graph.modules[op] in modules and (flow.casts_weight[op] or kind == "embedding_dense_backward"):
            on_share[op] = True
        else:
            on_share[op] = reads_share and kind != "nll_loss_forward"
    return np.array(on_share), contracts


def _once_for_each_pair(graph: Graph, pairs: list[Pair], contracts: Bools) -> Bools:
    """The ops whose results are all-reduced.

    The columns of a pair read one input, so their terms of its gradient are added up and reduced once.
    """
    pair_of = {graph.modules[op]: pair.row for pair in pairs for op in pair.columns}
    ops = graph.order[contracts[graph.order]].tolist()
    last = {pair_of[graph.modules[op]]: op for op in ops if graph.modules[op] in pair_of}
    all_reduces = np.zeros(graph.num_ops, bool)
    all_reduces[[*last.values(), *(op for op in ops if graph.modules[op] not in pair_of)]] = True
    return all_reduces


def _doubt(graph: Graph, flow: Dataflow, pairs: list[Pair]) -> str:
    """Why a model without a `tp_plan` may not run on shares, or "". Only pointwise ops take any width."""
    for pair in pairs:
        name, width = graph.modules[pair.row], _weight(flow, pair.row).shape[0]
        if any(graph.op_types[op] in _ATTENDS for op in pair.between):
            return f"it has no `tp_plan`, and the attention before {name} may fix its number of heads"
        if any(_weight(flow, column).shape[1] != width for column in pair.columns):
            return f"it has no `tp_plan`, and cuts up the result of {graph.modules[pair.columns[0]]}"
        for op in pair.between:
            if any(each.is_weight or each.shape[-1:] != (width,) for each in _operands(flow, op)):
                return f"it has no `tp_plan`, and {graph.op_names[op]} is more than a pointwise op"
        if not all(_weight(flow, op).dim_order for op in (*pair.columns, pair.row)):
            return f"{name} is no torch.nn.Linear"  # which multiplies by its weight's transpose
    return ""

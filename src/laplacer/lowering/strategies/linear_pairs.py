"""Finding the linear layers that tensor parallelism can split.

A column layer splits its outputs among the ranks, and a row layer its inputs. All ops between the two
then work on a share, and only the row's result must be summed.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from laplacer.lowering.strategies.dataflow import Dataflow
from laplacer.lowering.strategies.layers import Layers
from laplacer.problem import Graph
from laplacer.problem.op_sizes import OpSizes

_OVER_FEATURES = ("norm", "mean", "var", "std", "sum", "topk")


class Pair(NamedTuple):
    """The forward ops of column layers and their row layer, such as attention's q, k, v and output."""

    columns: tuple[int, ...]
    row: int
    between: tuple[int, ...]


def planned_pairs(graph: Graph, flow: Dataflow, layers: Layers) -> list[Pair]:
    """The pairs that a transformers model's `tp_plan` names, if the graph bears them out."""
    plan = graph.info.get("tp_plan")
    styles = plan if isinstance(plan, Mapping) else {}
    style_of = {
        op: styles.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", graph.modules[op]))
        for op in _linear_layers(graph, flow, layers)
    }
    columns, rows = ({op for op in style_of if style_of[op] == style} for style in ("colwise", "rowwise"))
    return _pairs(graph, flow, layers, columns, rows)


def found_pairs(graph: Graph, flow: Dataflow, layers: Layers) -> list[Pair]:
    """The pairs that the graph alone shows, for a model without a `tp_plan`."""
    ops = _linear_layers(graph, flow, layers)
    return _pairs(graph, flow, layers, ops, ops)


def _linear_layers(graph: Graph, flow: Dataflow, layers: Layers) -> set[int]:
    """The blocks' linear ops that have a module to themselves, which can then be split by its name."""
    ops = (flow.is_linear & ~graph.backward & layers.is_block[layers.of_op]).nonzero()[0].tolist()
    calls = Counter(graph.modules[op] for op in ops)
    return {op for op in ops if calls[graph.modules[op]] == 1}


def _pairs(graph: Graph, flow: Dataflow, layers: Layers, columns: set[int], rows: set[int]) -> list[Pair]:
    """Match columns with rows.

    A column whose share meets an op that needs the whole tensor is ruled out, which may free later layers.
    """
    forward = [op for op in graph.order.tolist() if not graph.backward[op]]
    while columns:
        pairs, spoiled = _follow_shares(forward, flow, layers.of_op.tolist(), columns, rows)
        if not spoiled:
            return pairs
        columns = columns - spoiled
    return []


def _follow_shares(
    forward: list[int], flow: Dataflow, layer_of: list[int], columns: set[int], rows: set[int]
) -> tuple[list[Pair], set[int]]:
    upstream: dict[int, frozenset[int]] = {}  # of an op that works on a share: all such ops that lead to it
    pairs, spoiled = list[Pair](), set[int]()
    for op in forward:
        shared = [source for source in flow.sources[op] if source in upstream]
        if not shared:
            if op in columns:
                upstream[op] = frozenset([op])
            continue
        before = frozenset[int]().union(*(upstream[source] for source in shared))
        meets_whole = any(flow.is_activation[each] for each in flow.sources[op] if each not in upstream)
        leaves_block = any(layer_of[source] != layer_of[op] for source in shared)
        if meets_whole or leaves_block or _needs_all_features(flow.sizes[op]):
            spoiled |= before
        elif not flow.is_linear[op]:
            upstream[op] = before | {op}
        elif op in rows:
            pairs.append(Pair(tuple(sorted(before & columns)), op, tuple(sorted(before - columns))))
        else:
            spoiled |= before
    unpaired = upstream.keys() - {column for pair in pairs for column in pair.columns}
    return pairs, (spoiled | unpaired) & columns


def _needs_all_features(sizes: OpSizes | None) -> bool:
    """Whether the op reduces over all features. A norm over each head, on four dimensions, does not."""
    if sizes is None or not sizes.operands:
        return False
    is_by_head = len(sizes.operands[0].shape) > 3
    return not is_by_head and any(part in sizes.op_type for part in _OVER_FEATURES)

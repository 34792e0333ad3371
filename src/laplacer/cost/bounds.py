"""Step times that no plan can beat under the stream model."""

import numpy as np

from laplacer.cost.compiled import kernel
from laplacer.cost.tables import Index, Tables, index
from laplacer.cost.timing import later
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats


@kernel
def longest_paths(tables: Tables, order: Index, op_cost: Floats, tensor_cost: Floats, length: Floats) -> None:
    """The longest path from each op's start to the end. A tensor costs only between groups."""
    for here in range(len(order) - 1, -1, -1):
        op, rest = order[here], 0.0
        for output in range(tables.output_start[op], tables.output_start[op + 1]):
            tensor = tables.outputs[output]
            for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                reader = tables.readers[read]
                crosses = tables.group_of[reader] != tables.group_of[op]
                rest = later(rest, length[reader] + crosses * tensor_cost[tensor])
        length[op] = op_cost[op] + rest


def lower_bound(graph: Graph, tables: Tables) -> float:
    """The longer of the critical path and the work per device, each op at its fastest."""
    fastest, length = tables.seconds.min(axis=1), np.empty(graph.num_ops)
    longest_paths(tables, index(graph.order), fastest, np.zeros(graph.num_tensors), length)
    return float(max(length.max(), fastest.sum() / len(tables.capacity)))


def work_bound(seconds: Floats, tables: Tables) -> float:
    """The busiest device's least work, from each group's time in each column, `(groups, columns)`.

    For any weights on the devices, the weighted mean load is at most the largest, and a group adds
    to it at least its cheapest weighted time. Weights by speed make this exact for divisible work.
    """
    devices, totals = np.bincount(tables.column_of), seconds.sum(axis=0)
    usable = np.column_stack(
        [tables.allowed[:, tables.column_of == c].any(axis=1) for c in range(len(totals))]
    )
    fastest = np.where(usable, seconds, np.inf).min(axis=1)
    bound = max(fastest.max(), fastest.sum() / devices.sum())
    if totals.all():
        weighted = np.where(usable, seconds / totals, np.inf).min(axis=1)
        bound = max(bound, weighted.sum() / (devices / totals).sum())
    return float(bound)

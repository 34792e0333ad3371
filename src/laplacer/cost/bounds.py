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

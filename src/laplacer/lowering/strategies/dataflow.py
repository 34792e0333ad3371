"""What each op of a traced graph has to do with the model's weights and inputs."""

from typing import NamedTuple

import numpy as np

from laplacer.problem import Graph
from laplacer.problem.arrays import Bools, by_row
from laplacer.problem.op_sizes import NO_SIZES, Operand, OpSizes

_LINEAR = ("mm", "addmm")
_HANDS_OVER = ("_to_copy", "accumulate_grad")  # the last step of a weight's gradient


class Dataflow(NamedTuple):
    """How each op relates to the weights and the inputs. Every field has an entry for each op."""

    sizes: list[OpSizes | None]
    sources: list[list[int]]  # the ops whose results it reads, apart from copies of weights
    casts_weight: Bools  # as autocast does
    is_linear: Bools  # it multiplies by a weight matrix, in either pass
    is_activation: Bools  # its result depends on both the inputs and the weights
    for_weights: Bools  # it only works out a weight's gradient


def sizes_by_op(graph: Graph) -> list[OpSizes | None]:
    return [None if row == NO_SIZES else graph.op_sizes[row] for row in graph.sizes_of.tolist()]


def dataflow_of(graph: Graph) -> Dataflow:
    sizes = sizes_by_op(graph)
    weights = [[operand.is_weight for operand in each.operands] if each else [] for each in sizes]
    types = np.array(graph.op_types)
    casts_weight = (types == "_to_copy") & np.array([own == [True] for own in weights])
    producers, readers = (ends[graph.tensor_bytes[graph.read_tensor] > 0] for ends in graph.edges)
    of_cast = casts_weight[producers]
    reads_cast = np.bincount(readers[of_cast], minlength=graph.num_ops) > 0
    is_linear = np.isin(types, _LINEAR) & (reads_cast | np.array([own[-1:] == [True] for own in weights]))
    starts, items = (each.tolist() for each in by_row(readers[~of_cast], producers[~of_cast], graph.num_ops))
    sources = [items[starts[op] : starts[op + 1]] for op in range(graph.num_ops)]

    reads_matrix = [any(map(_is_weight_matrix, each.operands)) for each in graph.op_sizes]
    from_inputs = (types == "input").tolist()
    from_weights = (reads_cast | np.array([*reads_matrix, False])[graph.sizes_of]).tolist()
    for op in graph.order.tolist():
        for source in sources[op]:
            from_inputs[op] |= from_inputs[source]
            from_weights[op] |= from_weights[source]

    read_count = np.bincount(producers, minlength=graph.num_ops)
    for_weights = graph.backward & (read_count == 0)
    is_last_step = for_weights[readers] & np.isin(types, _HANDS_OVER)[readers]
    for_weights[producers[is_last_step & (read_count[producers] == 1) & graph.backward[producers]]] = True
    is_activation = np.array(from_inputs) & np.array(from_weights) & ~for_weights
    return Dataflow(sizes, sources, casts_weight, is_linear, is_activation, for_weights)


def _is_weight_matrix(operand: Operand) -> bool:
    """Whether it is a matrix of weights.

    A graph cannot tell weights from buffers, but those that make positions and masks are vectors or flags.
    """
    stored = [size for dim, size in enumerate(operand.shape) if size > 1 and dim not in operand.broadcast]
    return operand.is_weight and len(stored) > 1 and "float" in operand.dtype

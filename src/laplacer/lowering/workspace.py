"""Memory that a step needs on a GPU beyond its tensors and its resident state."""

from typing import NamedTuple

import numpy as np

from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, floats
from laplacer.problem.generation_facts import by_op, generation_facts
from laplacer.problem.op_sizes import NO_SIZES, Operand, OpSizes
from laplacer.sources.options import UPDATE_COPIES

_MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


class Workspace(NamedTuple):
    """The bytes of workspace that each op needs."""

    while_running: Floats  # on the op's device, from its start to its end
    at_end: Floats  # on that device after the last op: the optimizer's copies, or autocast's


def is_modelled(graph: Graph, cluster: Cluster) -> bool:
    """Whether the graph is taken for PyTorch's ops on GPUs, whose workspace is counted.

    It is if two of these hold: ops have sizes, their times are estimated, and a device's kind is known.
    """
    is_estimated = np.isnan(graph.seconds) & ((graph.flops > 0) | (graph.bytes_moved > 0))
    for seconds in graph.kind_seconds.values():
        is_estimated &= np.isnan(seconds)
    signs = (graph.sizes_of != NO_SIZES).any(), is_estimated.any(), any(d.known_kind for d in cluster.devices)
    return sum(map(bool, signs)) >= 2


def workspace_of(graph: Graph, cluster: Cluster) -> Workspace:
    whole, parts = graph.whole, graph.microbatches * graph.replicas
    if not is_modelled(whole, cluster):
        return Workspace(np.zeros(graph.num_ops), np.zeros(graph.num_ops))
    by_row = [_scratch(sizes, parts) for sizes in whole.op_sizes]
    # Each micro-batch makes a whole gradient before it is added to `.grad`, unless it is a tensor already.
    fresh = whole.gradient_bytes * (np.array(whole.op_types) != "accumulate_grad") + partial_gradients(whole)
    running = floats([*by_row, 0.0])[whole.sizes_of] + fresh
    if facts := generation_facts(graph.info):  # so that the last decoding step fits as the prefill does
        running += by_op(whole, facts.growth) / parts
    copies = UPDATE_COPIES.get(str(graph.info.get("optimizer")), 0)
    at_end = copies * graph.gradient_bytes
    if graph.info.get("autocast") and not whole.backward.any():  # in training they are saved tensors
        at_end[: whole.num_ops] = floats([*map(_cached_cast, whole.op_sizes), 0.0])[whole.sizes_of]
    return Workspace(np.tile(running, graph.microbatches), at_end)


def partial_gradients(graph: Graph) -> Floats:
    """By op, what it adds to the gradient of a tied weight. `gradient_bytes` has only the last such term.

    A trace keeps a backward op whose results no op reads only if they go into `.grad`.
    """
    is_read = np.bincount(graph.tensor_producer, minlength=graph.num_ops) > 0
    is_term = graph.backward & ~is_read & (graph.gradient_bytes == 0) & (graph.info.get("source") == "trace")
    made = [sum(result.nbytes for result in sizes.results if result) for sizes in graph.op_sizes]
    return floats(floats([*made, 0.0])[graph.sizes_of] * is_term)


def _cached_cast(sizes: OpSizes) -> float:
    """The bytes of a weight's 16-bit copy, which autocast keeps until its region ends. 0 for other ops."""
    is_cast = sizes.op_type == "_to_copy" and sizes.operands[0].is_weight and sizes.operands[0].bits == 32
    return sizes.operands[0].nbytes / 2 if is_cast else 0.0


def _scratch(sizes: OpSizes, parts: int) -> float:
    """What CUDA's kernel allocates for itself, where that grows with the batch."""
    if sizes.op_type == "attention_backward":  # the query's gradient is summed in float32
        query = sizes.operand("query")
        return 4 * query.numel / parts if query and query.bits < 32 else 0.0
    if sizes.op_type == "_softmax_backward_data":  # the product of the gradient and the output
        return sizes.operands[0].nbytes / parts
    if sizes.op_type in _MATRIX_PRODUCTS:  # cuBLAS cannot read a broadcast matrix, such as a sum's gradient
        matrices = (sizes.resized(parts) or sizes).operands[-2:]
        return sum(each.numel * each.bits / 8 for each in matrices if _repeats_within_a_matrix(each))
    return 0.0


def _repeats_within_a_matrix(operand: Operand) -> bool:
    return any(dim >= len(operand.shape) - 2 for dim in operand.broadcast)

"""What `torch.compile` saves by fusing chains of pointwise ops and reductions, worked out from the graph."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.gpu.launches import is_product
from laplacer.cost.gpu.streams import WITHOUT_KERNEL, family_of
from laplacer.problem import Graph
from laplacer.problem.arrays import Bools, Floats, Ints, floats
from laplacer.problem.microbatches import part_bytes

_RECOMPUTED = ("pointwise", "concatenation")
_FUSED = (*_RECOMPUTED, "random", "lookup", "reduction", "softmax", "layer_norm", "batch_norm", "group_norm")


class Fusion(NamedTuple):
    is_fused: Bools  # the op runs in a generated kernel
    launches: Bools  # it is the last op of that kernel, or is not fused
    saved_bytes: Floats  # of its reads and writes
    is_unwritten: Bools  # by tensor: it never reaches memory


def fuse(graph: Graph, parts: int) -> Fusion:
    """Find the fused kernels of an unsplit graph, and what they save on 1 / `parts` of its batch.

    An op joins the kernel of an op that it reads from, unless an op that cannot be fused must run between
    them. A kernel reads each tensor once, and writes only those that are read from memory. The backward pass
    computes the values inside a pointwise chain again.
    """
    families = {name: _family(name) for name in set(graph.op_types)}
    is_fused, is_cheap = (
        np.array([families[name] in among for name in graph.op_types]) & (graph.bytes_moved > 0)
        for among in (_FUSED, _RECOMPUTED)
    )
    (producers, readers), tensors = graph.edges, graph.read_tensor
    depth, backward = _depths(graph, is_fused), graph.backward
    is_inside = is_fused[producers] & is_fused[readers] & (depth[producers] == depth[readers])
    is_inside &= backward[producers] == backward[readers]
    kernel_of = _components(graph.num_ops, producers[is_inside], readers[is_inside])

    is_interior = np.bincount(tensors, is_inside, graph.num_tensors) > 0
    is_recomputed = is_interior[tensors] & is_cheap[producers] & is_cheap[readers]
    stays_on_chip = is_inside | (is_recomputed & ~backward[producers] & backward[readers])
    is_repeat = np.ones(len(tensors), bool)
    is_repeat[np.unique(kernel_of[readers] * graph.num_tensors + tensors, return_index=True)[1]] = False
    is_unwritten = is_interior & (np.bincount(tensors, ~stays_on_chip, graph.num_tensors) == 0)

    sizes = part_bytes(graph, parts // graph.replicas)
    saved = np.bincount(readers, sizes[tensors] * (stays_on_chip | is_repeat), graph.num_ops)
    saved = saved + np.bincount(graph.tensor_producer, sizes * is_unwritten, graph.num_ops)
    launches, backwards = np.zeros(graph.num_ops, bool), graph.order[::-1]
    launches[backwards[np.unique(kernel_of[backwards], return_index=True)[1]]] = True
    return Fusion(is_fused, launches, floats(saved), is_unwritten)


def _family(op_type: str) -> str:
    """An op of no stated type may be anything, so it is not fused."""
    name = op_type.removesuffix(".backward")
    return "" if not name or is_product(name) or name in WITHOUT_KERNEL else family_of(name)


def _depths(graph: Graph, is_fused: Bools) -> Ints:
    """The most ops that cannot be fused on a path to each op."""
    (producers, readers), rank = graph.edges, np.argsort(graph.order)
    by_reader = np.argsort(rank[readers], kind="stable")
    depth, steps = [0] * graph.num_ops, (~is_fused).tolist()
    for producer, reader in zip(producers[by_reader].tolist(), readers[by_reader].tolist(), strict=True):
        depth[reader] = max(depth[reader], depth[producer] + steps[producer])
    return np.array(depth)


def _components(count: int, first: Ints, second: Ints) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # slow to import, and only needed here

    edges = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return np.array(csgraph.connected_components(edges, directed=False)[1], np.int64)

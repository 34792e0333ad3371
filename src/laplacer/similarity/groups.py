"""A computation graph as the kernel sees it: one node per group, with attributes free of scale."""

import networkx as nx
import numpy as np

from laplacer.errors import LaplacerError
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, positions

# A nominal device, for ops with no measured time. Only shares of the total matter.
_FLOPS, _BANDWIDTH = 1e13, 1e12


def group_graph(graph: Graph) -> nx.Graph:
    """The undirected graph of groups. Node g is group g.

    Nodes have `label` (the type of the group's longest forward op), `work` and `state` (its time and
    resident bytes) and `depth` (0 at the inputs, 1 at the end of the forward pass). Edges have `x` (bytes
    read, either way). Amounts are log2(1 + amount / mean), so a change of batch size hardly moves them.
    """
    if not isinstance(graph, Graph):
        raise LaplacerError(f"graph is of {type(graph)}. Give a laplacer.Graph.")
    graph = graph.whole
    seconds = nominal_seconds(graph)
    ranked = np.lexsort((np.array(graph.op_types), -seconds, graph.backward, graph.group_of))
    leaders = ranked[np.searchsorted(graph.group_of[ranked], np.arange(graph.num_groups))]
    work, state = _relative(graph.per_group(seconds)), _relative(graph.per_group(graph.state_bytes))
    depth = _group_depths(graph)

    groups = nx.Graph(name=graph.name)
    for group, op in enumerate(leaders):
        groups.add_node(
            group, label=graph.op_types[op], work=work[group], state=state[group], depth=depth[group]
        )
    ends = np.sort(graph.group_of[np.stack(graph.edges)], axis=0)
    crossing = ends[0] != ends[1]
    pairs, pair_of = np.unique(ends[:, crossing], axis=1, return_inverse=True)
    sizes = _relative(np.bincount(pair_of, graph.tensor_bytes[graph.read_tensor[crossing]]).astype(float))
    groups.add_weighted_edges_from(zip(*pairs.tolist(), sizes.tolist(), strict=True), weight="x")
    return groups


def nominal_seconds(graph: Graph) -> Floats:
    seconds = np.maximum(graph.flops / _FLOPS, graph.bytes_moved / _BANDWIDTH)
    for measured in (*graph.kind_seconds.values(), graph.seconds):
        seconds = np.where(np.isnan(measured), seconds, measured)
    return seconds


def _relative(amounts: Floats) -> Floats:
    return np.log2(1 + amounts / amounts.mean()) if amounts.any() else amounts


def _group_depths(graph: Graph) -> Floats:
    """The mean over a group's forward ops of the longest path to them, as a share of the longest of all."""
    producers, readers = graph.edges
    in_order = np.argsort(positions(graph.order)[readers])
    level = [0] * graph.num_ops
    for producer, reader in zip(producers[in_order].tolist(), readers[in_order].tolist(), strict=True):
        level[reader] = max(level[reader], level[producer] + 1)
    forward = ~graph.backward
    counted = forward | (graph.per_group(forward) == 0)[graph.group_of]
    share = np.minimum(np.array(level) / np.max(level, where=forward, initial=1), 1)
    return graph.per_group(share * counted) / graph.per_group(counted)

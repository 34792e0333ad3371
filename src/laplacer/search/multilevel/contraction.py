"""Joining groups into clusters along the edges that a good plan is least likely to cut."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, index
from laplacer.jit import kernel, step
from laplacer.problem.arrays import Floats, Ints, floats, number_by_first
from laplacer.search.annealing.draft import transferable_reads
from laplacer.search.scheduling.ranks import mean_op_seconds, mean_transfer_seconds

_MEMORY_SHARE = 0.25  # of the smallest device: larger clusters would pack badly
_LONGEST = 2.3  # times the mean cluster's time


class GroupGraph(NamedTuple):
    """An edge joins two groups that exchange tensors. It points the way that the first of them goes."""

    source: Index  # (edges,)
    target: Index
    traffic: Floats  # (edges,) seconds of transfers in both directions, if the edge is cut
    seconds: Floats  # (groups,) of all their ops
    memory: Floats  # (groups,) bytes of state and of the tensors that they keep
    rule_of: Index  # (groups,) only groups with the same pins and bars may join
    room: float  # the most memory that a cluster should take


def group_graph(evaluator: Evaluator) -> GroupGraph:
    graph, whole, tables = evaluator.graph, evaluator.graph.whole, evaluator.tables
    reads = np.flatnonzero(transferable_reads(whole))
    reads = reads[np.argsort(whole.backward[whole.read_op[reads]], kind="stable")]
    sender, receiver = (whole.group_of[ops[reads]].astype(np.int64) for ops in whole.edges)
    keys = np.minimum(sender, receiver) * graph.num_groups + np.maximum(sender, receiver)
    _, first, edge_of = np.unique(keys, return_index=True, return_inverse=True)
    transfers = mean_transfer_seconds(evaluator)[whole.read_tensor[reads]] * graph.microbatches
    made = np.bincount(graph.group_of[graph.tensor_producer], tables.size, graph.num_groups)
    return GroupGraph(
        source=index(sender[first]),
        target=index(receiver[first]),
        traffic=floats(np.bincount(edge_of, transfers, len(first))),
        seconds=graph.per_group(mean_op_seconds(evaluator)),
        memory=floats(tables.state + made),
        rule_of=tables.rule_of,
        room=np.inf if evaluator.is_roomy else _MEMORY_SHARE * float(tables.capacity.min()),
    )


def by_traffic(groups: GroupGraph) -> np.ndarray:
    """The edges, the dearest to cut first."""
    return np.argsort(-groups.traffic, kind="stable")


def contract(groups: GroupGraph, edges: np.ndarray, count: int) -> Ints:
    """Each group's cluster, from taking `edges` in turn until `count` clusters are left, as Kruskal does.

    An edge is passed over if its cluster would be too long or too large.
    """
    parent = index(np.arange(len(groups.seconds)))
    longest = _LONGEST * groups.seconds.sum() / count
    room = max(groups.room, 2 * groups.memory.sum() / count)
    sums = groups._replace(seconds=groups.seconds.copy(), memory=groups.memory.copy(), room=room)
    _unite(sums, index(edges), len(parent) - count, longest, parent)
    return number_by_first(parent)


def by_pair(groups: GroupGraph, values: Floats, labels: Ints) -> csr_array:
    """`(clusters, clusters)`: the mean value of the edges between each two, in either direction."""
    count, ends = int(labels.max()) + 1, labels[np.stack([groups.source, groups.target])]
    pairs, pair_of = np.unique(
        np.r_[ends[0], ends[1]] * np.int64(count) + np.r_[ends[1], ends[0]], False, True
    )
    means = np.bincount(pair_of, np.tile(values, 2), len(pairs)) / np.bincount(pair_of)
    return csr_array((means, np.divmod(pairs, count)), (count, count))


@step
def _root(parent: Index, group: int) -> int:
    while parent[group] != group:
        parent[group] = parent[parent[group]]
        group = parent[group]
    return group


@kernel
def _unite(sums: GroupGraph, edges: Index, merges: int, longest: float, parent: Index) -> None:
    """Union-find. A root holds its cluster's sums, and in the end every group points at its root."""
    for edge in edges:
        if merges <= 0:
            break
        one, other = _root(parent, sums.source[edge]), _root(parent, sums.target[edge])
        seconds, memory = sums.seconds[one] + sums.seconds[other], sums.memory[one] + sums.memory[other]
        is_small = seconds <= longest and memory <= sums.room
        if one != other and is_small and sums.rule_of[one] == sums.rule_of[other]:
            parent[other], sums.seconds[one], sums.memory[one] = one, seconds, memory
            merges -= 1
    for group in range(len(parent)):
        parent[group] = _root(parent, group)

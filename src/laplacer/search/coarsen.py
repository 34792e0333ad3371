"""Fewer, larger groups: the same ops and tensors, with fewer decisions to make."""

import numpy as np

from laplacer.cost import Simulator
from laplacer.cost.evaluator import Evaluator
from laplacer.cost.model import evaluator_of
from laplacer.errors import LaplacerError
from laplacer.jit import kernel
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, Ints, floats, ints, number_by_first
from laplacer.search.scheduling.ranks import mean_op_seconds, mean_transfer_seconds

_SHRINK_PER_LEVEL = 0.7
_MEMORY_SHARE = 0.25  # of the smallest device: larger groups would pack badly


def coarsen(graph: Graph, cluster: Cluster, groups: int = 100) -> Graph:
    """Merge groups until `groups` are left, or until memory, pins and bars allow no more."""
    if groups < 1:
        raise LaplacerError(f"groups = {groups}. Give a whole number from 1.")
    return (
        graph
        if graph.num_groups <= groups
        else graph.merge_groups(coarse_labels(evaluator_of(Simulator(graph, cluster)), groups))
    )


def coarsening_seconds(evaluator: Evaluator) -> float:
    """Roughly how long `coarse_labels` takes."""
    return 2e-6 * (evaluator.graph.num_groups + len(evaluator.graph.read_op))


def coarse_labels(evaluator: Evaluator, groups: int) -> Ints:
    """A label for each group, by levels of heavy-edge matching.

    A pair scores by the transfer time between the two over their combined size, and loses for each
    other neighbour, so chains close up before forks and joins do and parallel branches stay apart.
    """
    graph, tables = evaluator.graph, evaluator.tables
    sender, receiver = (graph.group_of[ops] for ops in graph.edges)
    seconds = graph.per_group(mean_op_seconds(evaluator))
    memory = tables.state + np.bincount(graph.group_of[graph.tensor_producer], tables.size, graph.num_groups)
    room = max(_MEMORY_SHARE * tables.capacity.min(), 2 * memory.sum() / groups)
    size = seconds / (seconds.mean() or 1) + memory / (memory.mean() or 1) * (not evaluator.is_roomy) + 0.1
    traffic = mean_transfer_seconds(evaluator)[graph.read_tensor]
    traffic = traffic + (0.1 * traffic.mean() if traffic.any() else 1)
    labels = np.arange(graph.num_groups, dtype=np.int32)
    while (count := int(labels.max()) + 1) > groups:
        weight, held = (floats(np.bincount(labels, amounts)) for amounts in (size, memory))
        rule = np.empty(count, np.int32)
        rule[labels] = tables.rule_of
        first, second, score = _scored_pairs(labels[sender], labels[receiver], traffic, weight)
        usable = np.flatnonzero((rule[first] == rule[second]) & (held[first] + held[second] <= room))
        merges = min(count - groups, max(1, int(count * (1 - _SHRINK_PER_LEVEL))))
        best = usable[np.argsort(-score[usable], kind="stable")]
        partner = np.arange(count, dtype=np.int32)
        if not _match(ints(first[best]), ints(second[best]), merges, partner):
            break
        labels = number_by_first(np.minimum(partner, np.arange(count)))[labels]
    return labels


def _scored_pairs(sender: Ints, receiver: Ints, traffic: Floats, weight: Floats) -> tuple[Ints, Ints, Floats]:
    """Joined pairs; and neighbours in numbering, for groups joined to nothing or only to a hub."""
    count, apart = len(weight), sender != receiver
    keys = np.minimum(sender, receiver).astype(np.int64) * count + np.maximum(sender, receiver)
    pairs, pair_of = np.unique(keys[apart], return_inverse=True)
    first, second = np.divmod(pairs, count)
    degree = np.bincount(np.concatenate([first, second]), minlength=count)
    forks = np.maximum(degree[first], 2) + np.maximum(degree[second], 2) - 3
    bond = np.sqrt(np.bincount(pair_of, traffic[apart], len(pairs))) / forks
    loose = (degree[:-1] == 0) | (degree[1:] == 0)
    next_to = np.flatnonzero(loose | (8 * degree.max() > count > 32))
    first, second = ints(np.r_[first, next_to]), ints(np.r_[second, next_to + 1])
    bond = np.r_[bond, np.where(loose[next_to], bond.max(initial=1e-9), bond.min(initial=1) / 2)]
    return first, second, floats(bond / (weight[first] + weight[second]) ** 2)


@kernel
def _match(first: Ints, second: Ints, merges: int, partner: Ints) -> int:
    """Join the best pairs whose ends are both still single, looking at most twice as far as needed."""
    made = 0
    for pair in range(len(first)):
        one, other = first[pair], second[pair]
        if made == merges or (pair > 2 * merges and 4 * made > merges):
            break
        if partner[one] == one and partner[other] == other:
            partner[one], partner[other] = other, one
            made += 1
    return made

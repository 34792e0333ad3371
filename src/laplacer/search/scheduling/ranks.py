"""Mean times of ops and transfers, and the ranks that they give the ops."""

import numpy as np

from laplacer.cost.bounds import longest_paths
from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import index
from laplacer.problem.arrays import Floats, Ints, positions


def mean_transfer_seconds(evaluator: Evaluator) -> Floats:
    """Each tensor's transfer time, averaged over the pairs of devices."""
    tables = evaluator.tables
    pairs = max(1, evaluator.cluster.num_devices * (evaluator.cluster.num_devices - 1))
    seconds: Floats = (tables.latency.sum() + tables.size * tables.seconds_per_byte.sum()) / pairs
    return seconds * (tables.size > 0)


def mean_op_seconds(evaluator: Evaluator) -> Floats:
    times = evaluator.tables.times
    seconds: Floats = times.seconds @ np.bincount(times.column_of, times.slowdowns()) / len(times.column_of)
    return seconds


def reads_on_all_devices(evaluator: Evaluator) -> int:
    """A list scheduler's work: it tries each group's first op, with its inputs, on each device."""
    graph = evaluator.graph
    return int(graph.num_groups * (1 + len(graph.read_op) / graph.num_ops) * evaluator.cluster.num_devices)


def upward_ranks(evaluator: Evaluator, transfer_share: float = 1.0) -> Floats:
    """The longest path from each op to the end, with times averaged over devices and links."""
    ranks, transfers = np.empty(evaluator.graph.num_ops), transfer_share * mean_transfer_seconds(evaluator)
    longest_paths(evaluator.tables, index(evaluator.order), mean_op_seconds(evaluator), transfers, ranks)
    return ranks


def thrifty_ranks(evaluator: Evaluator, ranks: Floats) -> Floats:
    """`ranks`, unless memory is short and the default order needs clearly less of it.

    Upward ranks put off each weight's gradient to the very end, which keeps its inputs alive.
    """
    if evaluator.is_roomy:
        return ranks
    together, by_rank = np.zeros(evaluator.graph.num_groups, np.int32), highest_first(evaluator, ranks)
    ranked, default = (evaluator.peaks_of(together, order)[0] for order in (by_rank, evaluator.order))
    if ranked < max(1.1 * default, 0.5 * evaluator.cluster.memory.sum()):
        return ranks
    producers, readers = evaluator.graph.edges
    backward, in_default_order = evaluator.graph.backward, -positions(evaluator.order).astype(np.float64)
    if (backward[producers] > backward[readers]).any() or not backward.any():
        return in_default_order
    return np.where(backward, in_default_order - 1, ranks)


def highest_first(evaluator: Evaluator, priority: Floats) -> Ints:
    return evaluator.order[np.argsort(-priority[evaluator.order], kind="stable")]

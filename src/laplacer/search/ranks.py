"""The order in which a list scheduler takes the ops, and the mean times that rank them."""

from typing import Any, NamedTuple

import numpy as np

from laplacer.cost.bounds import longest_paths
from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index, index
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, positions


class Walk(NamedTuple):
    """The order in which ops are placed, and the rules for placing them."""

    ops: Index
    footprint: Floats  # (groups,) the most tensor bytes that a group needs at one time
    capacity: Floats  # (devices,)
    insertion: bool
    contention: bool  # whether a transfer waits for its link


def mean_transfer_seconds(model: CostModel) -> Floats:
    """Each tensor's transfer time, averaged over the pairs of devices."""
    tables, pairs = model.tables, max(1, model.cluster.num_devices * (model.cluster.num_devices - 1))
    seconds: Floats = (tables.latency.sum() + tables.size * tables.seconds_per_byte.sum()) / pairs
    return seconds * (tables.size > 0)


def mean_op_seconds(model: CostModel) -> Floats:
    times = model.tables.times
    seconds: Floats = times.seconds @ np.bincount(times.column_of, times.slowdowns()) / len(times.column_of)
    return seconds


def reads_on_all_devices(model: CostModel) -> int:
    """A list scheduler's work: it tries each group's first op, with its inputs, on each device."""
    graph = model.graph
    return int(graph.num_groups * (1 + len(graph.read_op) / graph.num_ops) * model.cluster.num_devices)


def upward_ranks(model: CostModel, transfer_share: float = 1.0) -> Floats:
    """The longest path from each op to the end, with times averaged over devices and links."""
    ranks, transfers = np.empty(model.graph.num_ops), transfer_share * mean_transfer_seconds(model)
    longest_paths(model.tables, index(model.order), mean_op_seconds(model), transfers, ranks)
    return ranks


def walk_by(model: CostModel, priority: Floats, insertion: bool = True, contention: bool = True) -> Walk:
    """Highest priority first. No op may have a higher one than its inputs' producers."""
    ops = _highest_first(model, priority)
    return Walk(index(ops), _footprints(model.graph, ops), model.tables.capacity, insertion, contention)


def thrifty_ranks(model: CostModel, ranks: Floats) -> Floats:
    """`ranks`, unless memory is short and the default order needs clearly less of it.

    Upward ranks put off each weight's gradient to the very end, which keeps its inputs alive.
    """
    if model._is_roomy:
        return ranks
    together, by_rank = np.zeros(model.graph.num_groups, np.int32), _highest_first(model, ranks)
    ranked, default = (model._peaks_of(together, order)[0] for order in (by_rank, model.order))
    if ranked < max(1.1 * default, 0.5 * model.cluster.memory.sum()):
        return ranks
    producers, readers = model.graph.edges
    backward, in_default_order = model.graph.backward, -positions(model.order).astype(np.float64)
    if (backward[producers] > backward[readers]).any() or not backward.any():
        return in_default_order
    return np.where(backward, in_default_order - 1, ranks)


def _highest_first(model: CostModel, priority: Floats) -> Ints:
    return model.order[np.argsort(-priority[model.order], kind="stable")]


def _footprints(graph: Graph, ops: Any) -> Floats:
    """The peak that each group would reach on a device of its own."""
    where, count = positions(ops).astype(np.int64), graph.num_ops
    tensors = np.concatenate([np.arange(graph.num_tensors), graph.read_tensor])
    users = np.concatenate([graph.tensor_producer, graph.read_op])
    moments = graph.group_of[users].astype(np.int64) * (count + 1) + where[users]
    by_use = np.lexsort((moments, tensors))
    tensors, moments = tensors[by_use], moments[by_use]
    first = np.diff(tensors * graph.num_groups + moments // (count + 1), prepend=-1) != 0
    last = np.roll(first, -1)
    times = np.concatenate([moments[last] + 1, moments[first]])
    changes = np.concatenate([-graph.tensor_bytes[tensors[last]], graph.tensor_bytes[tensors[first]]])
    by_time, footprint = np.argsort(times, kind="stable"), np.zeros(graph.num_groups)
    np.maximum.at(footprint, times[by_time] // (count + 1), np.cumsum(changes[by_time]))
    return footprint


def order_by_start(walk: Walk, keys: Floats) -> Index:
    """Plan orders from what `put` returned along the walk, one row per schedule."""
    return walk.ops[np.argsort(keys, axis=-1, kind="stable")]

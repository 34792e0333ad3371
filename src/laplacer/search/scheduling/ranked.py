"""What HEFT and the learned decoder share: they take ops by rank, and a group goes where it has room."""

from typing import Any, NamedTuple

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, Tables, index
from laplacer.jit import step
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, positions
from laplacer.search.scheduling.partial_schedule import PartialSchedule, inputs_ready
from laplacer.search.scheduling.ranks import highest_first
from laplacer.timing import later


class Ranking(NamedTuple):
    ops: Index  # in the order that they are placed
    footprint: Floats  # (groups,) the most tensor bytes that a group needs at one time
    capacity: Floats  # (devices,)


def ranking_by(evaluator: Evaluator, priority: Floats) -> Ranking:
    """Highest priority first. No op may have a higher one than its inputs' producers."""
    ops = highest_first(evaluator, priority)
    return Ranking(index(ops), _footprints(evaluator.graph, ops), evaluator.tables.capacity)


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


@step
def _tensor_peak(ranking: Ranking, schedule: PartialSchedule, group: int, device: int, local: float) -> Any:
    """The device's peak of tensor bytes if it took the group, `local` bytes of whose inputs it holds."""
    return later(schedule.peak[device], schedule.live[device] + ranking.footprint[group] - local)


@step
def fill(
    tables: Tables, ranking: Ranking, schedule: PartialSchedule, group: int, device: int, local: float
) -> Any:
    """The share of the device's memory that would be needed with the group on it."""
    state = schedule.state[device] + tables.state[group]
    update = schedule.update[device] + tables.update[group]
    return (state + later(_tensor_peak(ranking, schedule, group, device, local), update)) / ranking.capacity[
        device
    ]


@step
def promise_room(tables: Tables, ranking: Ranking, schedule: PartialSchedule, op: int, device: int) -> None:
    """Reserve memory for the rest of the group whose first op goes to the device."""
    local = inputs_ready(tables, schedule, op, device, False)[2]
    schedule.peak[device] = _tensor_peak(ranking, schedule, tables.group_of[op], device, local)


@step
def list_starts(schedule: PartialSchedule, starts: Floats) -> None:
    """List the start times in the order of placing, nudged so that ops of no time sort first."""
    for here in range(len(starts)):
        op = schedule.order[here]
        starts[here] = schedule.start[op] + 1e-6 * (schedule.finish[op] - schedule.start[op])


def order_by_start(ranking: Ranking, starts: Floats) -> Index:
    """Plan orders from `list_starts`, one row per schedule."""
    return ranking.ops[np.argsort(starts, axis=-1, kind="stable")]

"""Earliest task first: of all pairs of a ready op and a device with room, take the one that starts first."""

from typing import Any, NamedTuple

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, Tables, is_allowed
from laplacer.cost.walk import duration, has_visited
from laplacer.heaps import Heaps, least_item, pop, push
from laplacer.jit import kernel, routine, step
from laplacer.problem.arrays import Floats
from laplacer.search.balancing import lasting_bytes, saved_for_backward, share_in_flight
from laplacer.search.scheduling.dispatch import remaining_paths
from laplacer.search.scheduling.loop import list_scheduler
from laplacer.search.scheduling.partial_schedule import (
    UNPLACED,
    PartialSchedule,
    inputs_ready,
    new_partial_schedule,
)
from laplacer.search.scheduling.ready_queues import ReadyQueues, new_ready_queues, next_start


class _EarliestStart(NamedTuple):
    queues: ReadyQueues  # an op waits on every device that it may go to
    offers: Index  # (ops,) devices that have not refused it; 0 once it is placed
    need: Floats  # (groups,) bytes reserved when the group is placed
    saved: Floats  # (tensors,) bytes reserved for a copy, which may stay until the backward pass
    room: Floats  # (devices,)


def earliest_start_plan(evaluator: Evaluator, capacity: Floats) -> tuple[Index, Index]:
    """An assignment and an order, in O(devices * (reads + ops * log(ops))) however wide the graph is."""
    ops, tables = evaluator.graph.num_ops, evaluator.tables
    longest_first = -remaining_paths(evaluator, tables.times.seconds.mean(axis=1))
    rule = _EarliestStart(
        queues=new_ready_queues(longest_first, [ops] * len(capacity)),
        offers=np.zeros(ops, np.uint32),
        need=lasting_bytes(evaluator),
        saved=tables.size * saved_for_backward(evaluator) * share_in_flight(evaluator),
        room=capacity.copy(),
    )
    schedule = new_partial_schedule(tables)
    _earliest_start(tables, schedule, rule)
    return schedule.assignment, schedule.order


@routine
def _offer(tables: Tables, schedule: PartialSchedule, rule: _EarliestStart, op: int) -> None:
    group = tables.group_of[op]
    home = np.int64(schedule.assignment[group])
    for device in range(len(rule.room)) if home == UNPLACED else range(home, home + 1):
        if is_allowed(tables, group, device):
            rule.offers[op] += 1
            push(rule.queues.arriving, device, inputs_ready(tables, schedule, op, device, False)[0], op)


@step
def _next_op(schedule: PartialSchedule, rule: _EarliestStart, device: int) -> tuple[float, Heaps]:
    """When the device can start an op, and the heaps that have it on top. Drops what others have taken."""
    queues = rule.queues
    while True:
        start = next_start(queues, device, schedule.device_free[device])
        heaps = queues.present if queues.present.size[device] else queues.arriving
        if not heaps.size[device] or rule.offers[least_item(heaps, device)]:
            return start, heaps
        pop(heaps, device)


@step
def _earliest_pair(tables: Tables, schedule: PartialSchedule, rule: _EarliestStart) -> tuple[Any, Any]:
    """Take it off its queue. Ties go to the longer path, then the faster device."""
    chosen, best = np.int64(0), (np.inf, np.inf, np.inf)
    for device in range(len(rule.room)):
        start, heaps = _next_op(schedule, rule, device)
        if heaps.size[device] and start <= best[0]:
            op = least_item(heaps, device)
            rank = (start, rule.queues.priority[op], duration(tables.times, op, device))
            if rank < best:
                chosen, best = np.int64(device), rank
    return pop(_next_op(schedule, rule, chosen)[1], chosen), chosen


@step
def _emptiest(tables: Tables, rule: _EarliestStart, group: int) -> Any:
    best = -1
    for device in range(len(rule.room)):
        if is_allowed(tables, group, device) and (best < 0 or rule.room[device] > rule.room[best]):
            best = device
    return best


@step
def _choose(tables: Tables, schedule: PartialSchedule, rule: _EarliestStart, here: int) -> tuple[int, int]:
    """A device without room refuses the op. One that all refuse goes to the emptiest."""
    while True:
        op, device = _earliest_pair(tables, schedule, rule)
        group = tables.group_of[op]
        home = np.int64(schedule.assignment[group])
        if rule.need[group] <= rule.room[device] if home == UNPLACED else home == device:
            break
        rule.offers[op] -= 1
        if not rule.offers[op]:
            device = _emptiest(tables, rule, group) if home == UNPLACED else home
            break
    rule.offers[op] = 0
    rule.room[device] -= (home == UNPLACED) * rule.need[group]
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        rule.room[device] -= (not has_visited(schedule.present, tensor, device)) * rule.saved[tensor]
    return op, device


_run = list_scheduler(_choose, on_ready=_offer)


@kernel
def _earliest_start(tables: Tables, schedule: PartialSchedule, rule: _EarliestStart) -> None:
    _run(tables, schedule, rule)

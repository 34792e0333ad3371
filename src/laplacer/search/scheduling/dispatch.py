"""An order for a fixed assignment, from running it with devices that never idle while an op is ready."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.bounds import longest_paths
from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, Tables, index
from laplacer.heaps import Heaps, least_key, new_heaps, pop, push
from laplacer.jit import kernel, routine, step
from laplacer.problem.arrays import Floats, floats
from laplacer.search.scheduling.loop import list_scheduler
from laplacer.search.scheduling.partial_schedule import PartialSchedule, inputs_ready, new_partial_schedule
from laplacer.search.scheduling.ready_queues import ReadyQueues, let_arrive, new_ready_queues, next_start
from laplacer.timing import later


class _Dispatch(NamedTuple):
    queues: ReadyQueues
    next_start: Floats  # (devices,)
    devices: Heaps  # one heap, by `next_start`. It also holds the times that a device had before
    left: Index  # (microbatches,) ops not yet placed
    in_flight: int


def dispatch_order(evaluator: Evaluator, assignment: Index, priority: Floats, in_flight: int) -> Index:
    """Each free device starts its ready op of lowest `priority`. Micro-batch m follows m - `in_flight`."""
    graph, devices = evaluator.graph, evaluator.cluster.num_devices
    rule = _Dispatch(
        queues=new_ready_queues(priority, np.bincount(assignment[graph.group_of], minlength=devices)),
        next_start=np.full(devices, np.inf),
        devices=new_heaps([2 * graph.num_ops]),
        left=np.full(graph.microbatches, graph.whole.num_ops, np.uint32),
        in_flight=in_flight,
    )
    schedule = new_partial_schedule(evaluator.tables, assignment)
    _dispatch(evaluator.tables, schedule, rule)
    return schedule.order


def critical_first_order(evaluator: Evaluator, assignment: Index) -> Index:
    remaining = remaining_paths(evaluator, assigned_seconds(evaluator, assignment))
    return dispatch_order(evaluator, assignment, -remaining, evaluator.graph.microbatches)


def assigned_seconds(evaluator: Evaluator, assignment: Index) -> Floats:
    return evaluator.tables.times.on(assignment[evaluator.graph.group_of])


def remaining_paths(evaluator: Evaluator, seconds: Floats) -> Floats:
    """The longest path from each op's start to the end, with transfers between groups at the mean rate."""
    tables, length = evaluator.tables, np.zeros(evaluator.graph.num_ops)
    transfers = tables.size * tables.seconds_per_byte.mean()
    longest_paths(tables, index(evaluator.order), floats(seconds), transfers, length)
    return length


@step
def _wake(rule: _Dispatch, device: int, time: float) -> None:
    if time < rule.next_start[device]:
        rule.next_start[device] = time
        push(rule.devices, 0, time, device)


@routine
def _enqueue(tables: Tables, schedule: PartialSchedule, rule: _Dispatch, op: int) -> None:
    """An op without inputs is passed over until its micro-batch's turn."""
    if tables.input_start[op] == tables.input_start[op + 1]:
        earlier = op // (len(schedule.order) // len(rule.left)) - rule.in_flight
        if earlier >= 0 and rule.left[earlier]:
            return
    device = np.int64(schedule.assignment[tables.group_of[op]])
    ready = inputs_ready(tables, schedule, op, device, False)[0]
    push(rule.queues.arriving, device, ready, op)
    _wake(rule, device, later(ready, schedule.device_free[device]))


@step
def _choose(tables: Tables, schedule: PartialSchedule, rule: _Dispatch, here: int) -> tuple[int, int]:
    while True:
        time, device = least_key(rule.devices, 0), pop(rule.devices, 0)
        if time == rule.next_start[device]:
            let_arrive(rule.queues, device, time)
            return pop(rule.queues.present, device), device


@step
def _move_on(tables: Tables, schedule: PartialSchedule, rule: _Dispatch, op: int) -> None:
    device, size = np.int64(schedule.assignment[tables.group_of[op]]), len(schedule.order) // len(rule.left)
    rule.next_start[device] = np.inf
    _wake(rule, device, next_start(rule.queues, device, schedule.device_free[device]))
    rule.left[op // size] -= 1
    admitted = op // size + rule.in_flight
    if not rule.left[op // size] and admitted < len(rule.left):
        for other in range(admitted * size, (admitted + 1) * size):
            if tables.input_start[other] == tables.input_start[other + 1]:
                _enqueue(tables, schedule, rule, other)


_run = list_scheduler(_choose, on_ready=_enqueue, on_placed=_move_on)


@kernel
def _dispatch(tables: Tables, schedule: PartialSchedule, rule: _Dispatch) -> None:
    _run(tables, schedule, rule)

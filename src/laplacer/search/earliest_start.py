"""Earliest task first: of all pairs of a ready op and a device with room, take the one that starts first."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index, Tables, device_bits, index, is_allowed
from laplacer.cost.walk import arrival, duration, first_visit, has_visited, send
from laplacer.jit import kernel, routine, step
from laplacer.problem.arrays import Floats
from laplacer.search.balancing import lasting_bytes, saved_for_backward, share_in_flight
from laplacer.search.dispatch import remaining_paths
from laplacer.search.event_heap import Heaps, least_key, new_heaps, pop, push
from laplacer.timing import later


class _State(NamedTuple):
    device: NDArray[np.int64]  # (groups,) -1 until placed
    need: Floats  # (groups,) bytes reserved when the group is placed
    saved: Floats  # (tensors,) bytes reserved for a copy, which may stay until the backward pass
    room: Floats  # (devices,)
    urgency: Floats  # (ops,) breaks ties; lowest first
    waiting: Index  # (ops,) inputs not yet produced
    offers: Index  # (ops,) devices that have not refused it; 0 once it has run
    finish: Floats
    device_free: Floats
    link_free: Floats
    sent: NDArray[np.uint64]
    order: Index


def earliest_start_plan(model: CostModel, capacity: Floats) -> tuple[Index, Index]:
    """An assignment and an order, in O(devices * (reads + ops * log(ops))) however wide the graph is."""
    graph, tables, devices = model.graph, model.tables, model.cluster.num_devices
    state = _State(
        device=np.full(graph.num_groups, -1, np.int64),
        need=lasting_bytes(model),
        saved=tables.size * saved_for_backward(model) * share_in_flight(model),
        room=capacity.copy(),
        urgency=-remaining_paths(model, tables.times.seconds.mean(axis=1)),
        waiting=index(np.diff(tables.input_start)),
        offers=np.zeros(graph.num_ops, np.uint32),
        finish=np.zeros(graph.num_ops),
        device_free=np.zeros(devices),
        link_free=np.zeros(model.cluster.num_links),
        sent=device_bits(tables),
        order=np.zeros(graph.num_ops, np.uint32),
    )
    _schedule(tables, state, *(new_heaps([graph.num_ops] * devices) for _ in range(2)))
    return index(state.device), state.order


@routine
def _inputs_ready(tables: Tables, state: _State, op: int, device: int, book: bool) -> float:
    """When the op's inputs can be on the device. With `book`, the transfers take their links and memory."""
    ready = 0.0
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        producer, size = tables.producer[tensor], tables.size[tensor]
        source, there = state.device[tables.group_of[producer]], state.finish[producer]
        if source != device and size and not has_visited(state.sent, tensor, device):
            if book:
                first_visit(state.sent, tensor, device)
                there = send(tables, state.link_free, source, device, size, there)
                state.room[device] -= state.saved[tensor]
            else:
                free, rate = state.link_free[tables.link_of[source, device]], tables.seconds_per_byte
                there = arrival(there, free, tables.latency[source, device], size, rate[source, device])
        ready = later(ready, there)
    return ready


@routine
def _offer(tables: Tables, state: _State, arriving: Heaps, op: int) -> None:
    group = tables.group_of[op]
    for device in range(len(state.room)):
        if is_allowed(tables, group, device) and (state.device[group] < 0 or state.device[group] == device):
            state.offers[op] += 1
            push(arriving, device, _inputs_ready(tables, state, op, device, np.bool_(False)), op)


@step
def _earliest(state: _State, arriving: Heaps, present: Heaps, device: int) -> Any:
    """When the device can start an op. Ops whose inputs come before it is free wait in `present`."""
    while arriving.size[device]:
        is_due = least_key(arriving, device) <= state.device_free[device]
        if state.offers[arriving.item[arriving.start[device]]] and not is_due:
            break
        op = pop(arriving, device)
        push(present, device, state.urgency[op], op)
    while present.size[device] and not state.offers[present.item[present.start[device]]]:
        pop(present, device)
    return state.device_free[device] if present.size[device] else least_key(arriving, device)


@step
def _last_resort(tables: Tables, state: _State, group: int) -> Any:
    best = state.device[group]
    if best < 0:
        for device in range(len(state.room)):
            if is_allowed(tables, group, device) and (best < 0 or state.room[device] > state.room[best]):
                best = device
    return best


@kernel
def _schedule(tables: Tables, state: _State, arriving: Heaps, present: Heaps) -> None:
    """Ties go to the longer path, then the faster device. An op that all refuse goes to the emptiest."""
    for op in range(len(state.order)):
        if not state.waiting[op]:
            _offer(tables, state, arriving, op)
    issued = 0
    while issued < len(state.order):
        device, best = np.int64(0), (np.inf, np.inf, np.inf)
        for other in range(len(state.room)):
            start = _earliest(state, arriving, present, other)
            if start < np.inf and start <= best[0]:
                heaps = present if present.size[other] else arriving
                op = heaps.item[heaps.start[other]]
                rank = (start, state.urgency[op], duration(tables.times, op, other))
                if rank < best:
                    device, best = np.int64(other), rank
        op = pop(present if present.size[device] else arriving, device)
        group = tables.group_of[op]
        is_new = state.device[group] < 0
        if state.need[group] > state.room[device] if is_new else state.device[group] != device:
            state.offers[op] -= 1
            if state.offers[op]:
                continue
            device = _last_resort(tables, state, group)
        state.device[group], state.offers[op], state.order[issued] = device, 0, op
        state.room[device] -= is_new * state.need[group]
        start = later(state.device_free[device], _inputs_ready(tables, state, op, device, np.bool_(True)))
        state.finish[op] = state.device_free[device] = start + duration(tables.times, op, device)
        issued += 1
        for output in range(tables.output_start[op], tables.output_start[op + 1]):
            tensor = tables.outputs[output]
            for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                state.waiting[tables.readers[read]] -= 1
                if not state.waiting[tables.readers[read]]:
                    _offer(tables, state, arriving, np.int64(tables.readers[read]))

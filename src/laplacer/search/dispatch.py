"""An order for a fixed assignment, from running it with devices that never idle while an op is ready."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.bounds import longest_paths
from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index, Tables, device_bits, index
from laplacer.cost.walk import duration, first_visit, send
from laplacer.jit import kernel, step
from laplacer.problem.arrays import Bools, Floats, floats
from laplacer.search.event_heap import Heaps, least_key, new_heaps, pop, push
from laplacer.timing import later


class _State(NamedTuple):
    device: Index  # (ops,)
    priority: Floats  # (ops,) lowest first
    waiting: Index  # (ops,) inputs not yet produced
    ready: Floats  # (ops,)
    left: Index  # (microbatches,) ops not yet dispatched
    done: Floats  # (microbatches,) their latest finish
    awake: Bools  # (devices,) whether the device has an event pending
    device_free: Floats
    arrives: Floats  # (devices,) scratch for one tensor
    link_free: Floats
    sent: NDArray[np.uint64]
    order: Index


def dispatch_order(model: CostModel, assignment: Index, priority: Floats, in_flight: int) -> Index:
    """Each free device starts its ready op of lowest `priority`. Micro-batch m waits for m - `in_flight`."""
    graph, tables, devices = model.graph, model.tables, model.cluster.num_devices
    state = _State(
        device=index(assignment[graph.group_of]),
        priority=floats(priority),
        waiting=index(np.diff(tables.input_start)),
        ready=np.zeros(graph.num_ops),
        left=np.full(graph.microbatches, graph.whole.num_ops, np.uint32),
        done=np.zeros(graph.microbatches),
        awake=np.zeros(devices, bool),
        device_free=np.zeros(devices),
        arrives=np.zeros(devices),
        link_free=np.zeros(model.cluster.num_links),
        sent=device_bits(tables),
        order=np.zeros(graph.num_ops, np.uint32),
    )
    heaps = new_heaps([*np.bincount(state.device, minlength=devices), graph.num_ops + devices])
    _dispatch(tables, state, heaps, in_flight)
    return state.order


def critical_first_order(model: CostModel, assignment: Index) -> Index:
    remaining = remaining_paths(model, assigned_seconds(model, assignment))
    return dispatch_order(model, assignment, -remaining, model.graph.microbatches)


def assigned_seconds(model: CostModel, assignment: Index) -> Floats:
    return model.tables.times.on(assignment[model.graph.group_of])


def remaining_paths(model: CostModel, seconds: Floats) -> Floats:
    """The longest path from each op's start to the end, with transfers between groups at the mean rate."""
    tables, length = model.tables, np.zeros(model.graph.num_ops)
    transfers = tables.size * tables.seconds_per_byte.mean()
    longest_paths(tables, index(model.order), floats(seconds), transfers, length)
    return length


@step
def _admit(tables: Tables, state: _State, heaps: Heaps, microbatch: int, time: float) -> None:
    ops = len(state.order) // len(state.left)
    for op in range(microbatch * ops, (microbatch + 1) * ops):
        if tables.input_start[op] == tables.input_start[op + 1]:
            push(heaps, len(state.awake), time, op)


@step
def _deliver(tables: Tables, state: _State, heaps: Heaps, op: int, finish: float) -> None:
    """Send the op's outputs, and announce the readers that have all their inputs under way."""
    home = state.device[op]
    for output in range(tables.output_start[op], tables.output_start[op + 1]):
        tensor = tables.outputs[output]
        state.arrives[home] = finish
        for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
            reader = tables.readers[read]
            target = state.device[reader]
            if target != home and first_visit(state.sent, tensor, target):
                state.arrives[target] = send(
                    tables, state.link_free, home, target, tables.size[tensor], finish
                )
            state.ready[reader] = later(state.ready[reader], state.arrives[target])
            state.waiting[reader] -= 1
            if not state.waiting[reader]:
                push(heaps, len(state.awake), state.ready[reader], np.int64(reader))


@kernel
def _dispatch(tables: Tables, state: _State, heaps: Heaps, in_flight: int) -> None:
    """Heap d holds device d's ready ops. The last holds events: op i is ready, or device i - ops chooses."""
    ops, events, microbatches, issued = len(state.order), len(state.awake), len(state.left), 0
    for microbatch in range(min(in_flight, microbatches)):
        _admit(tables, state, heaps, microbatch, 0.0)
    while heaps.size[events]:
        time = least_key(heaps, events)
        event = pop(heaps, events)
        device = np.int64(state.device[event]) if event < ops else event - ops
        if event < ops:
            push(heaps, device, state.priority[event], event)
        else:
            op = pop(heaps, device)
            finish, microbatch = time + duration(tables.times, op, device), op // (ops // microbatches)
            state.order[issued], state.device_free[device], state.awake[device] = op, finish, False
            issued += 1
            _deliver(tables, state, heaps, op, finish)
            state.left[microbatch] -= 1
            state.done[microbatch] = later(state.done[microbatch], finish)
            if not state.left[microbatch] and microbatch + in_flight < microbatches:
                _admit(tables, state, heaps, microbatch + in_flight, state.done[microbatch])
        if heaps.size[device] and not state.awake[device]:
            state.awake[device] = True
            push(heaps, events, later(time, state.device_free[device]), ops + device)

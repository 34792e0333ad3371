"""The event loop of the dataflow model. Times are microseconds.

An event is an op's outputs reaching its own device, a tensor reaching other devices, or a device
waking up. A bus serves in the order that ops start, so a transfer is timed as soon as it is queued.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.ledger import NOBODY
from laplacer.cost.tables import Index, Tables
from laplacer.cost.walk import duration
from laplacer.jit import kernel, routine, step
from laplacer.problem.arrays import Bools, Floats
from laplacer.timing import later


class Rules(NamedTuple):
    microseconds: Floats  # (ops, columns)
    bytes_per_microsecond: Floats  # (devices, devices)
    op_gap: float
    bus_gap: float
    name_rank: Index  # (ops,)
    successor_start: Index
    successors: Index  # one per read, by producer and then by name
    readers: Index  # `Tables.readers`, with each tensor's sorted by name


class EventState(NamedTuple):
    device: Index  # (ops,)
    missing: Index  # (ops,) inputs that have not arrived
    behind: Index  # (ops,) the next op in its device's queue
    first: Index  # (devices,) of the queue
    last: Index
    awake: Bools  # (devices,) has a wake-up in the heap
    bus_free: Floats  # (devices,)
    time: Floats  # the heap of events, sorted by time and then key
    key: NDArray[np.int64]  # precedence << 32 | serial number
    subject: Index  # by serial number: an op, ops + a tensor, or ops + tensors + a device
    counts: NDArray[np.int64]  # events in the heap, and events ever


def new_event_state(tables: Tables) -> EventState:
    ops, devices = len(tables.group_of), len(tables.capacity)
    events = 3 * ops + len(tables.size)
    return EventState(
        device=np.empty(ops, np.uint32),
        missing=np.empty(ops, np.uint32),
        behind=np.empty(ops, np.uint32),
        first=np.empty(devices, np.uint32),
        last=np.empty(devices, np.uint32),
        awake=np.empty(devices, bool),
        bus_free=np.empty(devices),
        time=np.empty(events),
        key=np.empty(events, np.int64),
        subject=np.empty(events, np.uint32),
        counts=np.empty(2, np.int64),
    )


@step
def _precedes(time: float, key: int, other_time: float, other_key: int) -> bool:
    return (time < other_time) | ((time == other_time) & (key < other_key))


@step
def _push(run: EventState, time: float, precedence: int, subject: int) -> None:
    hole, serial = run.counts[0], run.counts[1]
    run.counts[0], run.counts[1], run.subject[serial] = hole + 1, serial + 1, subject
    key = (precedence << 32) | serial
    while hole and _precedes(time, key, run.time[(hole - 1) >> 1], run.key[(hole - 1) >> 1]):
        parent = (hole - 1) >> 1
        run.time[hole], run.key[hole], hole = run.time[parent], run.key[parent], parent
    run.time[hole], run.key[hole] = time, key


@step
def _drop_first(run: EventState) -> None:
    size = run.counts[0] = run.counts[0] - 1
    time, key, hole = run.time[size], run.key[size], np.int64(0)
    while 2 * hole + 1 < size:
        left = 2 * hole + 1
        child = left + _precedes(run.time[left + 1], run.key[left + 1], run.time[left], run.key[left])
        if not _precedes(run.time[child], run.key[child], time, key):
            break
        run.time[hole], run.key[hole], hole = run.time[child], run.key[child], child
    run.time[hole], run.key[hole] = time, key


@step
def _wake(tables: Tables, run: EventState, device: int, time: float) -> None:
    ops = len(run.device)
    _push(run, time, ops + len(run.awake) + device, ops + len(tables.size) + device)
    run.awake[device] = True


@step
def _deliver(tables: Tables, run: EventState, op: int, now: float) -> None:
    """One input has arrived. With its last, the op joins its device's queue."""
    run.missing[op] -= 1
    if run.missing[op] == 0:
        device = run.device[op]
        if run.first[device] == NOBODY:
            run.first[device] = op
        else:
            run.behind[run.last[device]] = op
        run.last[device], run.behind[op] = op, NOBODY
        if not run.awake[device]:
            _wake(tables, run, device, now)


@step
def microseconds(seconds: float) -> Any:
    """Rounding decides which events tie, so the original's unit is kept and round figures stay round."""
    scaled = seconds * 1e6
    rounded = np.rint(scaled * 1e6) / 1e6
    return rounded if abs(rounded - scaled) <= 1e-14 * scaled else scaled


@kernel
def to_microseconds(times: Floats) -> None:
    for cell in range(len(times)):
        times[cell] = microseconds(times[cell])


@step
def _length(tables: Tables, rules: Rules, op: int, device: int) -> Any:
    if len(tables.times.speed) == 0:
        return rules.microseconds[op, tables.times.column_of[device]]
    return microseconds(duration(tables.times, op, device))


@step
def _start(tables: Tables, rules: Rules, run: EventState, op: int, now: float) -> None:
    """Run an op, and queue each output with remote readers on the bus, at the slowest of their links."""
    device, ops = run.device[op], len(run.device)
    length = _length(tables, rules, op, device)
    end, rank, read_here = now + length, np.int64(rules.name_rank[op]), False
    for output in range(tables.output_start[op], tables.output_start[op + 1]):
        tensor, rate = tables.outputs[output], np.inf
        for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
            target = run.device[rules.readers[read]]
            rate = min(rate, rules.bytes_per_microsecond[device, target])
            read_here |= target == device
        if rate < np.inf:
            served = later(now, run.bus_free[device])
            arrives = later(served, end) + tables.size[tensor] / rate
            run.bus_free[device] = arrives + rules.bus_gap
            # What arrives the instant that the bus turns to it takes the bus's place among equal times.
            _push(run, arrives, rank if arrives > served else ops + device, ops + tensor)
    if read_here:
        _push(run, end, rank, np.int64(op))
    _wake(tables, run, device, end + rules.op_gap * (length > 0))


@routine
def _simulate(tables: Tables, rules: Rules, assignment: Index, run: EventState) -> float:
    """The time of the last event. At equal times arrivals go first, by name, then buses, then devices."""
    ops, tensors, now = len(run.device), len(tables.size), 0.0
    run.counts[0] = run.counts[1] = 0
    for device in range(len(run.awake)):
        run.first[device], run.awake[device], run.bus_free[device] = NOBODY, False, 0.0
    for op in range(ops):
        run.device[op] = assignment[tables.group_of[op]]
        run.missing[op] = tables.input_start[op + 1] - tables.input_start[op] + 1
        _deliver(tables, run, np.uint32(op), now)
    while run.counts[0]:
        now, subject = run.time[0], run.subject[run.key[0] & 0xFFFFFFFF]
        _drop_first(run)
        if subject < ops:
            for read in range(rules.successor_start[subject], rules.successor_start[subject + 1]):
                if run.device[rules.successors[read]] == run.device[subject]:
                    _deliver(tables, run, rules.successors[read], now)
        elif subject < ops + tensors:
            tensor = subject - ops
            for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                if run.device[rules.readers[read]] != run.device[tables.producer[tensor]]:
                    _deliver(tables, run, rules.readers[read], now)
        else:
            woken = subject - ops - tensors
            ready, run.awake[woken] = run.first[woken], False
            if ready != NOBODY:
                run.first[woken] = run.behind[ready]
                _start(tables, rules, run, ready, now)
    for device in range(len(run.awake)):
        now = later(now, run.bus_free[device])
    return now


@kernel
def simulate_each(tables: Tables, rules: Rules, assignments: Index, run: EventState, times: Floats) -> None:
    for row in range(len(times)):
        times[row] = _simulate(tables, rules, assignments[row], run)

"""The timing rule inside kernels: a step for each kind of task, and the walk that times one plan by them.

The list scheduler and the annealer's windows take the same steps.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.host import issue
from laplacer.cost.op_times import OpTimes
from laplacer.cost.tables import Index, Tables, device_bits
from laplacer.jit import kernel, step
from laplacer.problem.arrays import Floats
from laplacer.timing import hold, later


@step
def transfer_seconds(tables: Tables, source: int, target: int, size: float) -> Any:
    return tables.latency[source, target] + size * tables.seconds_per_byte[source, target]


@step
def send(tables: Tables, link_free: Floats, source: int, target: int, size: float, produced: float) -> Any:
    """A copy task holds its link. Returns its arrival. Zero bytes are only a dependency."""
    if size == 0:
        return produced
    seconds = transfer_seconds(tables, source, target, size)
    return hold(link_free, tables.link_of[source, target], produced, seconds)


@step
def compute(tables: Tables, device_free: Floats, op: int, device: int, ready: float) -> tuple[float, float]:
    """A compute task holds its device. Returns its start and its finish."""
    start = later(ready, device_free[device])
    return start, hold(device_free, device, ready, duration(tables.times, op, device))


@step
def duration(times: OpTimes, op: int, device: int) -> Any:
    """`OpTimes.on`, for one op."""
    column = times.column_of[device]
    if len(times.speed) == 0:
        return times.seconds[op, column]
    scaled = times.terms[op, column, 0] / times.speed[device]
    return min(scaled + times.terms[op, column, 1], scaled / times.parts + times.terms[op, column, 2])


@step
def has_visited(bits: NDArray[np.uint64], tensor: int, device: int) -> Any:
    return (bits[tensor, device >> 6] >> np.uint64(device & 63)) & np.uint64(1) != 0


@step
def first_visit(bits: NDArray[np.uint64], tensor: int, device: int) -> Any:
    """Add the device to the tensor's set, and say whether it is new there."""
    is_new = not has_visited(bits, tensor, device)
    bits[tensor, device >> 6] |= np.uint64(1) << np.uint64(device & 63)
    return is_new


@step
def leave(bits: NDArray[np.uint64], tensor: int, device: int) -> Any:
    """Take the device out of the tensor's set, and say whether it was there."""
    was_there = has_visited(bits, tensor, device)
    bits[tensor, device >> 6] &= ~(np.uint64(1) << np.uint64(device & 63))
    return was_there


class WalkTimes(NamedTuple):
    """What `simulate` leaves behind. Op `i` received `received[i]` tensors, listed from `input_start[i]`."""

    start: Floats  # (ops,)
    finish: Floats  # (ops,)
    issued: Floats  # (ops,) by the host
    received: Index  # (ops,)
    inbox: Index  # (reads,) tensors
    arrives: Floats  # (reads,)
    device_free: Floats  # devices, then host threads
    link_free: Floats
    sent: NDArray[np.uint64]


def new_walk_times(tables: Tables) -> WalkTimes:
    ops, reads = len(tables.group_of), len(tables.inputs)
    return WalkTimes(
        start=np.zeros(ops),
        finish=np.zeros(ops),
        issued=np.zeros(ops),
        received=np.zeros(ops, np.uint32),
        inbox=np.zeros(reads, np.uint32),
        arrives=np.zeros(reads),
        device_free=tables.new_clocks(),
        link_free=np.zeros(int(tables.link_of.max()) + 1),
        sent=device_bits(tables),
    )


@step
def clear(array: NDArray[Any]) -> None:
    for cell in range(array.size):
        array.flat[cell] = 0


@step
def copy_into(target: NDArray[Any], source: NDArray[Any]) -> None:
    for cell in range(len(source)):
        target[cell] = source[cell]


@kernel
def simulate(tables: Tables, assignment: Index, order: Index, out: WalkTimes) -> Any:
    """Returns the step time. The walk is inlined twice, so that a host that is not counted costs nothing."""
    if tables.host.threads:
        return _walk(tables, assignment, order, out, True)
    return _walk(tables, assignment, order, out, False)


@step
def _walk(tables: Tables, assignment: Index, order: Index, out: WalkTimes, has_host: bool) -> float:
    """Walk the order: fetch each op's missing inputs, then run it when it is issued and its device is free.

    A finished op posts its outputs to their remote readers, so every inbox is in the plan order of
    the producers without a sort. A tensor goes to a device once; later readers there run after the
    first, so they need not wait for it again.
    """
    clear(out.received)
    clear(out.device_free)
    clear(out.link_free)
    clear(out.sent)
    step_time = 0.0
    for op in order:
        device = assignment[tables.group_of[op]]
        ready, first, kept, copies = 0.0, tables.input_start[op], 0, 0
        for slot in range(first, first + out.received[op]):
            tensor = out.inbox[slot]
            if first_visit(out.sent, tensor, device):
                producer = tables.producer[tensor]
                source = assignment[tables.group_of[producer]]
                arrives = send(
                    tables, out.link_free, source, device, tables.size[tensor], out.finish[producer]
                )
                out.inbox[first + kept], out.arrives[first + kept] = tensor, arrives
                kept, copies = kept + 1, copies + (tables.size[tensor] > 0)
                ready = later(ready, arrives)
        if has_host:
            out.issued[op] = issue(tables.host, out.device_free, op, device, copies, 0.0)
            ready = later(ready, out.issued[op])
        start, finish = compute(tables, out.device_free, op, device, ready)
        out.received[op], out.start[op], out.finish[op] = kept, start, finish
        step_time = later(step_time, finish)
        for output in range(tables.output_start[op], tables.output_start[op + 1]):
            tensor = tables.outputs[output]
            for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                reader = tables.readers[read]
                if assignment[tables.group_of[reader]] != device:
                    out.inbox[tables.input_start[reader] + out.received[reader]] = tensor
                    out.received[reader] += 1
    return step_time


@kernel
def simulate_each(
    tables: Tables, assignments: Index, orders: Index, scratch: WalkTimes, times: Floats
) -> None:
    for row in range(len(times)):
        times[row] = simulate(tables, assignments[row], orders[row], scratch)

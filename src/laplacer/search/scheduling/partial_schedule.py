"""A schedule under construction: when an op could start on a device, and what placing it there changes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.host import issue, issue_time
from laplacer.cost.tables import Index, Tables, device_bits, index
from laplacer.cost.walk import (
    clear,
    compute,
    duration,
    first_visit,
    has_visited,
    leave,
    send,
    transfer_seconds,
)
from laplacer.jit import routine, step
from laplacer.problem.arrays import Floats
from laplacer.search.scheduling.gaps import Gaps, find_gap, new_gaps, occupy, reset_gaps
from laplacer.timing import finish_time, later

UNPLACED = 2**32 - 1


class PartialSchedule(NamedTuple):
    """With `contention` and without `insertion`, its times are exactly the stream model's for `order`.

    Its bytes are an estimate, since the devices of later reads are not known yet: a tensor stays on all
    devices that it has reached, until its last read on any.
    """

    insertion: bool  # whether an op or a transfer may use idle time before those placed already
    contention: bool  # whether a transfer waits for its link
    assignment: Index  # (groups,) or UNPLACED
    order: Index  # (ops,) as they were placed
    start: Floats  # (ops,)
    finish: Floats
    produced: Index  # (ops,) how many of its inputs have their producer placed
    inbox: Index  # `Tables.inputs`, each op's in the order that they were produced
    device_free: Floats  # after the last op: devices, then host threads
    gaps: Gaps
    link_from: Floats  # (links,) each link's latest busy stretch lasts from here to `link_free`
    link_free: Floats
    present: NDArray[np.uint64]  # (tensors, words) the devices that hold each tensor
    unread: Index  # (tensors,) reads still to come
    state: Floats  # (devices,) bytes
    update: Floats  # (devices,) more bytes while the optimizer runs
    live: Floats  # (devices,) tensor bytes at this point of the order
    peak: Floats  # (devices,) the most tensor bytes so far, or promised to a placed group


def new_partial_schedule(
    tables: Tables, assignment: Index | None = None, *, insertion: bool = False, contention: bool = True
) -> PartialSchedule:
    ops, devices, links = len(tables.group_of), len(tables.capacity), int(tables.link_of.max()) + 1
    return PartialSchedule(
        insertion=insertion,
        contention=contention,
        assignment=index(np.full(len(tables.state), UNPLACED) if assignment is None else assignment),
        order=np.zeros(ops, np.uint32),
        start=np.zeros(ops),
        finish=np.zeros(ops),
        produced=np.zeros(ops, np.uint32),
        inbox=np.zeros(len(tables.inputs), np.uint32),
        device_free=tables.new_clocks(),
        gaps=new_gaps(devices * insertion),
        link_from=np.zeros(links),
        link_free=np.zeros(links),
        present=device_bits(tables),
        unread=np.zeros(len(tables.size), np.uint32),
        state=np.zeros(devices),
        update=np.zeros(devices),
        live=np.zeros(devices),
        peak=np.zeros(devices),
    )


@step
def _add_state(tables: Tables, schedule: PartialSchedule, group: int) -> None:
    schedule.state[schedule.assignment[group]] += tables.state[group]
    schedule.update[schedule.assignment[group]] += tables.update[group]


@routine
def reset_schedule(tables: Tables, schedule: PartialSchedule) -> None:
    """Take all ops out. Groups keep their devices."""
    reset_gaps(schedule.gaps)
    for times in (schedule.device_free, schedule.link_from, schedule.link_free):
        clear(times)
    for levels in (schedule.state, schedule.update, schedule.live, schedule.peak):
        clear(levels)
    clear(schedule.produced)
    clear(schedule.present)
    for tensor in range(len(schedule.unread)):
        schedule.unread[tensor] = tables.reader_start[tensor + 1] - tables.reader_start[tensor]
    for group in range(len(schedule.assignment)):
        if schedule.assignment[group] != UNPLACED:
            _add_state(tables, schedule, group)


@step
def inputs_ready(
    tables: Tables, schedule: PartialSchedule, op: int, device: int, book: bool
) -> tuple[float, float, float]:
    """When the op would be issued, with its inputs on the device; the seconds of transfers; the bytes there.

    With `book`, the transfers take their links, and the op its thread. Under insertion, a transfer that ends
    before its link's latest busy stretch does not wait for it.
    """
    ready = moving = local = 0.0
    host, copies = tables.host, 0
    for slot in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = schedule.inbox[slot]
        producer, size = tables.producer[tensor], tables.size[tensor]
        source, arrives = schedule.assignment[tables.group_of[producer]], schedule.finish[producer]
        is_here = has_visited(schedule.present, tensor, device)
        local += is_here * size
        if source != device and size > 0:
            produced, link = arrives, tables.link_of[source, device]
            seconds = transfer_seconds(tables, source, device, size)
            arrives, moving = produced + seconds, moving + (not is_here) * seconds
            copies += not is_here
            is_inserted = schedule.insertion and arrives <= schedule.link_from[link]
            if schedule.contention and not (is_here or is_inserted):
                arrives = finish_time(produced, schedule.link_free[link], seconds)
                if book:
                    if produced > schedule.link_free[link]:
                        schedule.link_from[link] = produced
                    send(tables, schedule.link_free, source, device, size, produced)
        ready = later(ready, arrives)
    if host.threads:
        ready = later(
            ready, schedule.device_free[host.thread_of[device]] + issue_time(host, op, device, copies)
        )
        if book:
            issue(host, schedule.device_free, op, device, copies, 0.0)
    return ready, moving, local


@step
def free_from(schedule: PartialSchedule, device: int, ready: float, seconds: float) -> Any:
    """When the idle time begins in which the device would run an op that is ready at `ready`."""
    if schedule.insertion:
        return schedule.gaps.begin[device, find_gap(schedule.gaps, device, ready, seconds)]
    return schedule.device_free[device]


@step
def put(tables: Tables, schedule: PartialSchedule, op: int, device: int) -> None:
    """Place a ready op as early as it can run."""
    group, (start, _, _) = tables.group_of[op], inputs_ready(tables, schedule, op, device, True)
    if schedule.assignment[group] == UNPLACED:
        schedule.assignment[group] = device
        _add_state(tables, schedule, group)
    if schedule.insertion:
        finish, seconds = start, duration(tables.times, op, device)
        if seconds > 0:
            start, finish = occupy(schedule.gaps, device, start, seconds)
            schedule.device_free[device] = later(schedule.device_free[device], finish)
    else:
        start, finish = compute(tables, schedule.device_free, op, device, start)
    schedule.start[op], schedule.finish[op] = start, finish
    _hold_tensors(tables, schedule, op, device)


@step
def _hold_tensors(tables: Tables, schedule: PartialSchedule, op: int, device: int) -> None:
    """Outputs and copies appear; after its last read, a tensor leaves every device."""
    for output in range(tables.output_start[op], tables.output_start[op + 1]):
        first_visit(schedule.present, tables.outputs[output], device)
        schedule.live[device] += tables.size[tables.outputs[output]]
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        schedule.live[device] += first_visit(schedule.present, tensor, device) * tables.size[tensor]
    schedule.peak[device] = later(schedule.peak[device], schedule.live[device] + tables.workspace[op])
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        schedule.unread[tensor] -= 1
        if not schedule.unread[tensor]:
            _release(tables, schedule, tensor, tables.producer[tensor])
            for reader in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                _release(tables, schedule, tensor, tables.readers[reader])


@step
def _release(tables: Tables, schedule: PartialSchedule, tensor: int, user: int) -> None:
    device = schedule.assignment[tables.group_of[user]]
    schedule.live[device] -= leave(schedule.present, tensor, device) * tables.size[tensor]

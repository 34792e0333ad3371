"""A schedule under construction: what HEFT and the learned decoder both fill, op by op."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.tables import Index, Tables, device_bits
from laplacer.cost.walk import arrival, clear, duration, first_visit, has_visited
from laplacer.jit import routine, step
from laplacer.problem.arrays import Floats
from laplacer.search.gaps import Gaps, find_gap, new_gaps, occupy, reset_gaps
from laplacer.search.ranks import Walk
from laplacer.timing import later

UNPLACED = 2**32 - 1


class PartialSchedule(NamedTuple):
    gaps: Gaps
    finish: Floats  # (ops,)
    link_from: Floats  # (links,) each link's latest busy stretch
    link_until: Floats
    present: NDArray[np.uint64]  # (tensors, words) the devices that hold each tensor
    unread: Index  # (tensors,) reads still to come
    state: Floats  # (devices,)
    live: Floats  # (devices,) tensor bytes at this point of the walk
    peak: Floats  # (devices,) the most tensor bytes so far, or promised to a placed group


def new_partial_schedule(tables: Tables) -> PartialSchedule:
    devices, links = len(tables.capacity), int(tables.link_of.max()) + 1
    return PartialSchedule(
        gaps=new_gaps(devices),
        finish=np.zeros(len(tables.group_of)),
        link_from=np.zeros(links),
        link_until=np.zeros(links),
        present=device_bits(tables),
        unread=np.zeros(len(tables.size), np.uint32),
        state=np.zeros(devices),
        live=np.zeros(devices),
        peak=np.zeros(devices),
    )


@routine
def reset_schedule(tables: Tables, schedule: PartialSchedule, assignment: Index) -> None:
    reset_gaps(schedule.gaps)
    for levels in (schedule.link_from, schedule.link_until, schedule.state, schedule.live, schedule.peak):
        clear(levels)
    clear(schedule.present)
    for tensor in range(len(schedule.unread)):
        schedule.unread[tensor] = tables.reader_start[tensor + 1] - tables.reader_start[tensor]
    for group in range(len(assignment)):
        assignment[group] = UNPLACED


@step
def inputs_ready(
    tables: Tables, walk: Walk, schedule: PartialSchedule, assignment: Index, op: int, device: int, book: bool
) -> tuple[float, float, float]:
    """When the op's inputs would be on the device, the seconds of new transfers, and the bytes already there.

    Ops are not placed in time order, so a transfer that ends before its link's latest busy stretch
    does not wait for it.
    """
    ready = moving = local = 0.0
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        producer, size = tables.producer[tensor], tables.size[tensor]
        source, arrives = assignment[tables.group_of[producer]], schedule.finish[producer]
        is_here = has_visited(schedule.present, tensor, device)
        local += is_here * size
        if source != device and size > 0:
            produced, link = arrives, tables.link_of[source, device]
            latency, per_byte = tables.latency[source, device], tables.seconds_per_byte[source, device]
            arrives = arrival(produced, 0.0, latency, size, per_byte)
            moving += (not is_here) * (arrives - produced)
            if walk.contention and not is_here and arrives > schedule.link_from[link]:
                arrives = arrival(produced, schedule.link_until[link], latency, size, per_byte)
                if book:
                    if produced > schedule.link_until[link]:
                        schedule.link_from[link] = produced
                    schedule.link_until[link] = arrives
        ready = later(ready, arrives)
    return ready, moving, local


@step
def tensor_peak(walk: Walk, schedule: PartialSchedule, group: int, device: int, local: float) -> Any:
    """The device's peak of tensor bytes if it took the group, `local` bytes of whose inputs it holds."""
    return later(schedule.peak[device], schedule.live[device] + walk.footprint[group] - local)


@step
def fill(tables: Tables, walk: Walk, schedule: PartialSchedule, group: int, device: int, local: float) -> Any:
    """The share of the device's memory that would be needed with the group on it."""
    needed = schedule.state[device] + tables.state[group] + tensor_peak(walk, schedule, group, device, local)
    return needed / walk.capacity[device]


@step
def _hold_tensors(tables: Tables, schedule: PartialSchedule, assignment: Index, op: int, device: int) -> None:
    """Outputs and copies appear; after its last read, a tensor leaves every device."""
    for output in range(tables.output_start[op], tables.output_start[op + 1]):
        first_visit(schedule.present, tables.outputs[output], device)
        schedule.live[device] += tables.size[tables.outputs[output]]
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        schedule.live[device] += (
            first_visit(schedule.present, tables.inputs[read], device) * tables.size[tables.inputs[read]]
        )
    schedule.peak[device] = later(schedule.peak[device], schedule.live[device])
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        schedule.unread[tensor] -= 1
        if not schedule.unread[tensor]:
            for word in range(schedule.present.shape[1]):
                if schedule.present[tensor, word]:
                    for holder in range(64 * word, min(64 * word + 64, len(schedule.live))):
                        schedule.live[holder] -= (
                            has_visited(schedule.present, tensor, holder) * tables.size[tensor]
                        )


@routine
def put(
    tables: Tables, walk: Walk, schedule: PartialSchedule, assignment: Index, op: int, device: int
) -> float:
    """Place the op as early as it can run. Returns its start, nudged so that ops of no time sort first."""
    group, seconds = tables.group_of[op], duration(tables.times, op, device)
    start, _, local = inputs_ready(tables, walk, schedule, assignment, op, device, True)
    if assignment[group] == UNPLACED:
        assignment[group] = device
        schedule.state[device] += tables.state[group]
        schedule.peak[device] = tensor_peak(walk, schedule, group, device, local)
    if seconds > 0:
        gap = find_gap(schedule.gaps, device, start, seconds, walk.insertion)
        start = later(start, schedule.gaps.begin[device, gap])
        occupy(schedule.gaps, device, gap, start, start + seconds)
    schedule.finish[op] = start + seconds
    _hold_tensors(tables, schedule, assignment, op, device)
    return float(start + 1e-6 * seconds)

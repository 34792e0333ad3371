"""What the decoder tells the policy about putting one group on each device.

Times are measured in mean op times and squashed, so one policy fits any graph and any cluster.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.tables import Index, Tables, is_allowed
from laplacer.cost.walk import clear, duration, transfer_seconds
from laplacer.jit import routine, step
from laplacer.problem.arrays import Bools, Floats
from laplacer.rl.hints import Hints
from laplacer.rl.softmax import squash
from laplacer.search.scheduling.partial_schedule import UNPLACED, PartialSchedule, free_from, inputs_ready
from laplacer.search.scheduling.ranked import Ranking, fill
from laplacer.timing import finish_time, later

# Each feature, with the weight that it has before any training: close to earliest finish.
FEATURES = {
    "ends a little later than on the best device": -6.0,
    "ends clearly later": -8.0,
    "ends far later": -8.0,
    "needs short transfers": 0.0,
    "needs long transfers": 0.0,
    "leaves the device idle before it": 0.0,
    "share of input bytes already there": 1.0,
    "device is booked beyond it": 0.0,
    "device has its heaviest producer": 0.0,
    "device's share of the work so far": 0.0,
    "device would pass its fair share": 0.0,
    "device is unused": 0.0,
    "memory fill": 0.0,
    "memory nearly full": 0.0,
    "the whole group is slower there": 0.0,
    "its readers' other inputs are there": 0.0,
    "work waiting to follow on the device": 0.0,
    "LPCA distance to the device's recent groups": 0.0,
    "its chain, both passes counted, ends a little later": 0.0,
    "its chain ends clearly later": 0.0,
    "its chain ends far later": 0.0,
}
_LOOKAHEAD = 8  # readers of a tensor, and inputs of a reader, that are looked at
_RECENCY = 0.3  # the weight of the newest group in a device's running centroid


class Outlook(NamedTuple):
    """Per device, but for `rough_finish`.

    The `rough` arrays are a second schedule, in which a group's ops run as one and a chain is booked
    whole. It foresees what the real one learns too late: the rest of the chain, and the backward pass.
    """

    features: NDArray[np.float32]  # (devices, features)
    open: Bools
    chance: Floats
    finish: Floats
    fill: Floats
    pull: Floats
    load: Floats
    waiting: Floats
    rough_start: Floats
    rough_end: Floats  # of the group's chain
    rough_free: Floats
    rough_finish: Floats  # (groups,)
    centroid: NDArray[np.float32]  # (devices, components)


def new_outlook(tables: Tables, hints: Hints) -> Outlook:
    groups, devices, components = len(tables.state), len(tables.capacity), hints.positions.shape[1]
    rows: list[Any] = [*(np.zeros(devices) for _ in range(9)), np.zeros(groups)]
    features, centroid = (np.zeros((devices, width), np.float32) for width in (len(FEATURES), components))
    return Outlook(features, np.zeros(devices, bool), *rows, centroid)  # type: ignore[call-arg]


@step
def reset_outlook(outlook: Outlook) -> None:
    clear(outlook.load)
    clear(outlook.waiting)
    clear(outlook.rough_free)
    clear(outlook.centroid)


@step
def _work(tables: Tables, hints: Hints, group: int, device: int) -> Any:
    return hints.group_seconds[group, tables.times.column_of[device]] * hints.slowdown[device]


@step
def _pull_of_readers(tables: Tables, hints: Hints, outlook: Outlook, assignment: Index, op: int) -> None:
    """The transfer time that each device may save because the op's readers need data from there too."""
    clear(outlook.pull)
    for output in range(tables.output_start[op], tables.output_start[op + 1]):
        tensor = tables.outputs[output]
        first = tables.reader_start[tensor]
        for read in range(first, min(tables.reader_start[tensor + 1], first + _LOOKAHEAD)):
            reader, seconds = tables.readers[read], hints.transfer_seconds[tensor]
            device, start = assignment[tables.group_of[reader]], tables.input_start[reader]
            if device != UNPLACED:
                outlook.pull[device] += seconds
                continue
            for slot in range(start, min(tables.input_start[reader + 1], start + _LOOKAHEAD)):
                device = assignment[tables.group_of[tables.producer[tables.inputs[slot]]]]
                if device != UNPLACED:
                    outlook.pull[device] += min(seconds, hints.transfer_seconds[tables.inputs[slot]])


@step
def _rough_chain(
    tables: Tables, hints: Hints, outlook: Outlook, assignment: Index, op: int, device: int
) -> None:
    group = tables.group_of[op]
    is_booked = hints.only_child[group] and assignment[hints.parent[group]] == device
    start = 0.0 if is_booked else outlook.rough_free[device]
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        size, sender = tables.size[tables.inputs[read]], tables.group_of[tables.producer[tables.inputs[read]]]
        source = assignment[sender]
        moving = transfer_seconds(tables, source, device, size)
        start = later(start, outlook.rough_finish[sender] + hints.transfer_trips * moving)
    work = _work(tables, hints, group, device) / hints.microbatches
    slowdown = (work + 1e-3 * hints.unit) / (hints.mean_seconds[group] + 1e-3 * hints.unit)
    outlook.rough_start[device] = start
    outlook.rough_end[device] = start + slowdown * hints.chain_seconds[group]


@routine
def describe(
    tables: Tables, ranking: Ranking, hints: Hints, schedule: PartialSchedule, outlook: Outlook, op: int
) -> None:
    """Fill in `features`, ordered as `FEATURES`, and `open`: the devices with room, or else the emptiest."""
    group, unit, devices = tables.group_of[op], hints.unit, len(outlook.load)
    assignment = schedule.assignment
    parent_device = UNPLACED if hints.parent[group] == UNPLACED else assignment[hints.parent[group]]
    quickest = soonest = roughly_soonest = emptiest = np.inf
    for column in range(hints.group_seconds.shape[1]):
        quickest = min(quickest, hints.group_seconds[group, column])
    _pull_of_readers(tables, hints, outlook, assignment, op)
    for device in range(devices):
        ready, moving, local = inputs_ready(tables, schedule, op, device, False)
        seconds, row = duration(tables.times, op, device), outlook.features[device]
        free, booked = free_from(schedule, device, ready, seconds), schedule.device_free[device]
        finish = outlook.finish[device] = finish_time(ready, free, seconds)
        full = fill(tables, ranking, schedule, group, device, local)
        outlook.fill[device] = later(full, 1.0) if is_allowed(tables, group, device) else np.inf
        _rough_chain(tables, hints, outlook, assignment, op, device)
        if outlook.fill[device] < emptiest:
            emptiest, soonest, roughly_soonest = outlook.fill[device], np.inf, np.inf
        if outlook.fill[device] == emptiest:
            soonest, roughly_soonest = min(soonest, finish), min(roughly_soonest, outlook.rough_end[device])
        work, distance = _work(tables, hints, group, device), 0.0
        for component in range(hints.positions.shape[1]):
            distance += abs(hints.positions[group, component] - outlook.centroid[device, component])
        waiting = outlook.waiting[device] - (device == parent_device) * hints.chain_seconds[group]
        row[3], row[4] = squash(moving, unit), squash(moving, 10 * unit)
        row[5] = squash(later(ready - free, 0.0), 2 * unit)
        row[6] = local / later(hints.input_bytes[op], 1e-9)
        row[7] = squash(later(booked - finish, 0.0), 4 * unit)
        row[8] = device == parent_device
        row[9] = min(outlook.load[device] / hints.fair_seconds, 3.0)
        row[10] = squash(later((outlook.load[device] + work / 2) / hints.fair_seconds - 1, 0.0), 0.05)
        row[11] = outlook.load[device] == 0
        row[12], row[13] = min(full, 1.0), min(later(full - 0.8, 0.0) * 5, 1.0)
        row[14] = squash(work - quickest, 4 * unit)
        row[15] = squash(outlook.pull[device], unit)
        row[16] = squash(later(waiting, 0.0), 12 * unit)
        row[17] = squash(distance, 3.0)
    for device in range(devices):
        outlook.open[device] = outlook.fill[device] == emptiest
        delay, row = later(outlook.finish[device] - soonest, 0.0), outlook.features[device]
        row[0] = squash(delay, 0.3 * unit)
        row[1] = squash(delay, 3 * unit)
        row[2] = squash(delay, 30 * unit)
        delay = later(outlook.rough_end[device] - roughly_soonest, 0.0)
        row[18], row[19], row[20] = squash(delay, unit), squash(delay, 6 * unit), squash(delay, 40 * unit)


@step
def note_choice(
    tables: Tables, hints: Hints, outlook: Outlook, assignment: Index, group: int, device: int
) -> None:
    recency = _RECENCY if outlook.load[device] else 1.0
    for component in range(hints.positions.shape[1]):
        moved = hints.positions[group, component] - outlook.centroid[device, component]
        outlook.centroid[device, component] += recency * moved
    work = _work(tables, hints, group, device)
    outlook.load[device] += work
    outlook.rough_finish[group] = outlook.rough_start[device] + work / hints.microbatches
    outlook.rough_free[device] = later(outlook.rough_free[device], outlook.rough_end[device])
    if hints.only_child[group] and assignment[hints.parent[group]] != device:
        left, parent_finish = assignment[hints.parent[group]], outlook.rough_finish[hints.parent[group]]
        outlook.rough_free[left] = later(outlook.rough_free[left] - hints.chain_seconds[group], parent_finish)
    outlook.waiting[device] += hints.offspring_seconds[group]
    if hints.parent[group] != UNPLACED:
        outlook.waiting[assignment[hints.parent[group]]] -= hints.chain_seconds[group]

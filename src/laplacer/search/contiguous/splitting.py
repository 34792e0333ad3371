"""The dynamic program that gives consecutive stages to a line of devices."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.max_load import pays_for_transfers
from laplacer.jit import kernel, step
from laplacer.problem.arrays import Floats, Ints, floats, ints
from laplacer.search.contiguous.stages import Stages
from laplacer.timing import later

_LONGEST_SKIP = 16  # unused devices between two used ones


class Line(NamedTuple):
    """Devices in the order of their stages; every array is in that order."""

    device: Ints
    capacity: Floats
    in_flight: Floats  # micro-batches whose activations it holds at once
    load_per_byte: Floats  # seconds of its own time for each byte that enters or leaves
    latency: Floats  # (devices, devices)
    seconds_per_byte: Floats


class Split(NamedTuple):
    total: float  # seconds of all stages and transfers
    slowest: float  # seconds of the slowest stage or link
    device_of_block: Ints


class _Table(NamedTuple):
    """By device and cut: the best way to start (`entry`) and to end (`exit`) the device's stage there."""

    entry: Floats  # (devices, cuts, 2) total and slowest
    exit: Floats
    previous_device: Ints
    stage_start: Ints


def new_line(evaluator: Evaluator, devices: Ints) -> Line:
    tables, pairs = evaluator.tables, np.ix_(devices, devices)
    links = float(evaluator.uses_order)  # a load model charges transfers to the devices instead
    pays = pays_for_transfers(evaluator.cluster) * (not evaluator.uses_order)
    usual_link = tables.seconds_per_byte.sum(axis=1) / max(len(devices) - 1, 1)
    return Line(
        device=ints(devices),
        capacity=tables.capacity[devices],
        in_flight=np.ones(len(devices)),
        load_per_byte=floats((pays * usual_link)[devices]),
        latency=floats(links * tables.latency[pairs]),
        seconds_per_byte=floats(links * tables.seconds_per_byte[pairs]),
    )


def splitting_seconds(devices: int, cuts: int) -> float:
    """Roughly how long `new_line` and one `best_split` take."""
    return devices * (2e-8 * devices + 2e-9 * cuts**2 + 1e-8 * cuts * min(devices, _LONGEST_SKIP))


def best_split(stages: Stages, line: Line, slowest: float | None) -> Split | None:
    """The least total with no stage or link above `slowest`, or else the least slowest, if any split fits."""
    shape = (len(line.device), len(stages.cuts))
    table = _Table(*np.full((2, *shape, 2), np.inf), *np.full((2, *shape), -1, np.int32))
    goal = int(slowest is None)
    _fill(stages, line, table, goal, np.inf if slowest is None else slowest)
    place, end = int(table.exit[:, -1, goal].argmin()), shape[1] - 1
    total, longest = table.exit[place, end]
    if total == np.inf:
        return None
    device_of_block = np.zeros(end, np.int32)
    while end:
        begin = table.stage_start[place, end]
        device_of_block[begin:end] = line.device[place]
        place, end = table.previous_device[place, begin], begin
    return Split(total, longest, device_of_block)


@step
def _improves(cell: Floats, goal: int, total: float, slowest: float) -> bool:
    if (slowest if goal else total) >= cell[goal]:
        return False
    cell[0], cell[1] = total, slowest
    return True


@step
def _transfer(stages: Stages, line: Line, way: int, cut: int, source: int, target: int) -> float:
    latency: float = stages.messages[way, cut] * line.latency[source, target]
    return latency + float(stages.crossing[way, cut] * line.seconds_per_byte[source, target])


@kernel
def _fill(stages: Stages, line: Line, table: _Table, goal: int, ceiling: float) -> None:
    """entry[d, i] is the best exit[p < d, i] and its link; exit[d, j] the best entry[d, i] and stage."""
    for place in range(len(line.device)):
        seconds, barred = stages.seconds[line.device[place]], stages.barred[line.device[place]]
        table.entry[place, 0, 0] = table.entry[place, 0, 1] = 0.0
        for begin in range(len(stages.cuts) - 1):
            entry = table.entry[place, begin]
            for before in range(max(0, place - 1 - _LONGEST_SKIP), place):
                onwards = _transfer(stages, line, 0, begin, before, place)
                back = _transfer(stages, line, 1, begin, place, before)
                total = table.exit[before, begin, 0] + onwards + back
                slowest = later(table.exit[before, begin, 1], later(onwards, back))
                if slowest <= ceiling and _improves(entry, goal, total, slowest):
                    table.previous_device[place, begin] = before
            if entry[0] == np.inf:
                continue
            for end in range(begin + 1, len(stages.cuts)):
                load, memory = seconds[end] - seconds[begin], stages.state[end] - stages.state[begin]
                if load > ceiling or barred[end] > barred[begin] or memory > line.capacity[place]:
                    break
                load += stages.exchanged[begin, end] * line.load_per_byte[place]
                memory += stages.peak[begin, end] + (line.in_flight[place] - 1) * stages.held[begin, end]
                if load > ceiling or memory > line.capacity[place]:
                    continue
                if _improves(table.exit[place, end], goal, entry[0] + load, later(entry[1], load)):
                    table.stage_start[place, end] = begin

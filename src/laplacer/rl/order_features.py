"""What the sequencer tells the policy about each op that a device could run next."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.tables import Index, Tables
from laplacer.cost.walk import duration, has_visited, transfer_seconds
from laplacer.jit import routine, step
from laplacer.problem.arrays import Floats
from laplacer.rl.softmax import squash
from laplacer.search.scheduling.partial_schedule import PartialSchedule, inputs_ready
from laplacer.timing import later

# Each feature, with the weight that it has before any training: the longest path first, without waiting.
ORDER_FEATURES = {
    "the op's own priority": 0.0,
    "its remaining path is a little shorter than the longest": -3.0,
    "clearly shorter": -3.0,
    "far shorter": -3.0,
    "starts a little later than the soonest": -5.0,
    "starts clearly later": -5.0,
    "leaves idle a device that has no time to spare": 0.0,
    "holds up the op with the longest path": 0.0,
    "by more than that op can spare": 0.0,
    "its path has time to spare": 0.0,
    "its path soon leaves the device": 0.0,
    "its path leaves the device at some point": 0.0,
    "for a device that has no time to spare": 0.0,
    "for a device that will be out of work": 0.0,
    "takes long": 0.0,
    "needs transfers": 0.0,
    "takes more memory than it frees": 0.0,
    "the same, on a device that is nearly full": 0.0,
    "comes late in the decoder's order": 0.0,
    "comes much later there": 0.0,
}
MAX_RIVALS = 5


class Agenda(NamedTuple):
    """A step under way on fixed devices. An op's path is the longest from its start to the end."""

    device: Index  # (ops,)
    path: Floats
    path_here: Floats  # until the path leaves the op's device
    next_device: Index  # where it goes then; the op's own if it never leaves
    planned: Floats  # the op's place in the decoder's order
    ready: Floats  # when its inputs would be there over free links
    work_left: Floats  # (devices,)
    work_ready: Floats  # the part of `work_left` whose inputs are produced
    soonest: Floats  # about when the device can start its next op
    end: Floats  # (1,) no order can now finish the step sooner
    rivals: Index  # (MAX_RIVALS,) the ops to choose from, longest path first
    starts: Floats
    chance: Floats
    features: NDArray[np.float32]  # (MAX_RIVALS, features)


def new_agenda(tables: Tables) -> Agenda:
    ops, devices = len(tables.group_of), len(tables.capacity)
    return Agenda(
        device=np.zeros(ops, np.uint32),
        path=np.zeros(ops),
        path_here=np.zeros(ops),
        next_device=np.zeros(ops, np.uint32),
        planned=np.zeros(ops),
        ready=np.zeros(ops),
        work_left=np.zeros(devices),
        work_ready=np.zeros(devices),
        soonest=np.zeros(devices),
        end=np.zeros(1),
        rivals=np.zeros(MAX_RIVALS, np.uint32),
        starts=np.zeros(MAX_RIVALS),
        chance=np.zeros(MAX_RIVALS),
        features=np.zeros((MAX_RIVALS, len(ORDER_FEATURES)), np.float32),
    )


@step
def free_transfer(tables: Tables, tensor: int, source: int, target: int) -> float:
    """The seconds that a tensor takes over a link that is free; none within a device."""
    size = tables.size[tensor]
    return float((size > 0) * transfer_seconds(tables, source, target, size))


@routine
def trace_paths(tables: Tables, order: Index, agenda: Agenda) -> None:
    """Unlike upward ranks, these count the op times and transfers of the devices that were chosen."""
    for here in range(len(order) - 1, -1, -1):
        op = order[here]
        home = agenda.device[op]
        rest, rest_here, onward = 0.0, 0.0, home
        for output in range(tables.output_start[op], tables.output_start[op + 1]):
            tensor = tables.outputs[output]
            for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                reader = tables.readers[read]
                target = agenda.device[reader]
                length = agenda.path[reader] + free_transfer(tables, tensor, home, target)
                if length > rest:
                    rest, rest_here = length, (target == home) * agenda.path_here[reader]
                    onward = agenda.next_device[reader] if target == home else target
        seconds = duration(tables.times, op, home)
        agenda.path[op], agenda.path_here[op] = seconds + rest, seconds + rest_here
        agenda.next_device[op] = onward


@step
def _growth(tables: Tables, schedule: PartialSchedule, op: int, device: int) -> float:
    """The bytes that the op would add to its device."""
    growth = 0.0
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        is_new, is_last_read = not has_visited(schedule.present, tensor, device), schedule.unread[tensor] == 1
        growth += (is_new - is_last_read) * tables.size[tensor]
    for output in range(tables.output_start[op], tables.output_start[op + 1]):
        growth += tables.size[tables.outputs[output]]
    return growth


@routine
def describe_rivals(
    tables: Tables, schedule: PartialSchedule, agenda: Agenda, count: int, unit: float
) -> None:
    """Fill in `features`, ordered as `ORDER_FEATURES`."""
    leader, soonest, first_planned = agenda.rivals[0], np.inf, np.inf
    device = agenda.device[leader]
    held = schedule.state[device] + schedule.live[device]
    fullness = min(later(held / tables.capacity[device] - 0.6, 0.0) * 2.5, 1.5)
    for rival in range(count):
        op, row = agenda.rivals[rival], agenda.features[rival]
        ready, moving, _ = inputs_ready(tables, schedule, op, device, False)
        agenda.starts[rival] = later(ready, schedule.device_free[device])
        growth = _growth(tables, schedule, op, device)
        soonest, first_planned = min(soonest, agenda.starts[rival]), min(first_planned, agenda.planned[op])
        row[15] = squash(moving, unit)
        row[16] = growth / (abs(growth) + 0.005 * tables.capacity[device])
        row[17] = row[16] * fullness
    end = later(
        agenda.end[0], later(soonest + agenda.work_left[device], agenda.starts[0] + agenda.path[leader])
    )
    for rival in range(count):
        op, row, start = agenda.rivals[rival], agenda.features[rival], agenda.starts[rival]
        seconds, shorter = duration(tables.times, op, device), agenda.path[leader] - agenda.path[op]
        row[0] = 1.0
        row[1] = squash(shorter, 0.3 * unit)
        row[2] = squash(shorter, 3 * unit)
        row[3] = squash(shorter, 30 * unit)
        row[4], row[5] = squash(start - soonest, 0.1 * unit), squash(start - soonest, unit)
        row[6] = squash(start - soonest, 0.3 * unit + end - soonest - agenda.work_left[device])
        hold_up = (rival > 0) * later(start + seconds - agenda.starts[0], 0.0)
        row[7] = squash(hold_up, unit)
        row[8] = squash(hold_up, 0.3 * unit + end - agenda.starts[0] - agenda.path[leader])
        row[9] = squash(later(end - start - agenda.path[op], 0.0), 10 * unit)
        onward, leaves_at = agenda.next_device[op], start + agenda.path_here[op]
        leaves = onward != device
        row[10], row[11] = leaves * (1 - squash(agenda.path_here[op], 4 * unit)), leaves
        row[12] = leaves * (1 - squash(later(end - leaves_at - agenda.work_left[onward], 0.0), 10 * unit))
        busy_for = schedule.device_free[onward] + agenda.work_ready[onward] - leaves_at
        row[13] = leaves * (1 - squash(later(busy_for, 0.0), 2 * unit)) * row[10]
        row[14] = squash(seconds, 2 * unit)
        behind = agenda.planned[op] - first_planned
        row[18], row[19] = squash(behind, 1.0), squash(behind, 30.0)

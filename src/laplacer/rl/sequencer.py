"""Learned priorities for the order: with the devices fixed, the policy picks each device's next op.

    logit(op) = weights[op] · features(op)

The step is played forward in time. The device that can start soonest chooses among its ready ops
of longest path, and may wait for one whose inputs are still on their way.
"""

from typing import NamedTuple

import numpy as np

from laplacer.cost.tables import Index, Tables
from laplacer.cost.walk import clear, duration, first_visit, has_visited, send
from laplacer.jit import kernel, routine, step
from laplacer.rl.decoder import Singles
from laplacer.rl.order_features import MAX_RIVALS, Agenda, describe_rivals, free_transfer, trace_paths
from laplacer.rl.softmax import draw
from laplacer.search.event_heap import Heaps, new_heaps, pop, push
from laplacer.search.random_state import RandomState
from laplacer.timing import later


class Sequences(NamedTuple):
    orders: Index  # (samples, ops)
    scores: Singles  # (samples, ops, features): ∂ log p(order) / ∂ weights; or no rows


def new_queues(tables: Tables) -> Heaps:
    """A heap of ready ops for each device. `_begin` shares the room out among them."""
    return new_heaps([len(tables.group_of)] + [0] * (len(tables.capacity) - 1))


@step
def _announce(tables: Tables, agenda: Agenda, queues: Heaps, op: int) -> None:
    device = np.int64(agenda.device[op])
    push(queues, device, -agenda.path[op], np.int64(op))
    agenda.work_ready[device] += duration(tables.times, op, device)
    agenda.soonest[device] = min(agenda.soonest[device], later(agenda.ready[op], agenda.device_free[device]))


@routine
def _begin(tables: Tables, assignment: Index, order: Index, agenda: Agenda, queues: Heaps) -> None:
    clear(queues.start)
    for here in range(len(order)):
        op = order[here]
        agenda.device[op], agenda.planned[op] = assignment[tables.group_of[op]], here
        queues.start[agenda.device[op] + 1] += 1
    trace_paths(tables, order, agenda)
    for levels in (agenda.ready, agenda.device_free, agenda.work_left, agenda.held, agenda.link_free):
        clear(levels)
    clear(agenda.present)
    for device in range(len(agenda.soonest)):
        agenda.soonest[device], agenda.work_ready[device] = np.inf, 0.0
        queues.start[device + 1] += queues.start[device]
    for tensor in range(len(agenda.unread)):
        agenda.unread[tensor] = tables.reader_start[tensor + 1] - tables.reader_start[tensor]
    for group in range(len(tables.state)):
        agenda.held[assignment[group]] += tables.state[group]
    for op in range(len(agenda.device)):
        agenda.work_left[agenda.device[op]] += duration(tables.times, op, agenda.device[op])
        agenda.waiting[op] = tables.input_start[op + 1] - tables.input_start[op]
        if not agenda.waiting[op]:
            _announce(tables, agenda, queues, op)


@step
def _fetch(tables: Tables, agenda: Agenda, op: int) -> float:
    """Book the op's transfers and return its start. After its last read, a tensor leaves every device."""
    device = agenda.device[op]
    start = agenda.device_free[device]
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        producer, size = tables.producer[tensor], tables.size[tensor]
        if first_visit(agenda.present, tensor, device):
            source, produced = agenda.device[producer], agenda.finish[producer]
            start = later(start, send(tables, agenda.link_free, source, device, size, produced))
            agenda.held[device] += size
        agenda.unread[tensor] -= 1
        if not agenda.unread[tensor]:
            for holder in range(len(agenda.held)):
                agenda.held[holder] -= has_visited(agenda.present, tensor, holder) * size
    return float(start)


@routine
def _run(tables: Tables, agenda: Agenda, queues: Heaps, op: int, count: int) -> float:
    """Run the op and put its `count` rivals back. Returns the end that its path now makes certain."""
    device, start = np.int64(agenda.device[op]), _fetch(tables, agenda, op)
    seconds = duration(tables.times, op, device)
    finish = agenda.finish[op] = agenda.device_free[device] = start + seconds
    agenda.work_left[device] -= seconds
    agenda.soonest[device] = np.inf
    for rival in range(count):
        agenda.work_ready[device] -= duration(tables.times, agenda.rivals[rival], device)
        if agenda.rivals[rival] != op:
            _announce(tables, agenda, queues, np.int64(agenda.rivals[rival]))
    for output in range(tables.output_start[op], tables.output_start[op + 1]):
        tensor = tables.outputs[output]
        first_visit(agenda.present, tensor, device)
        agenda.held[device] += tables.size[tensor]
        for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
            reader = np.int64(tables.readers[read])
            arrives = finish + free_transfer(tables, tensor, device, agenda.device[reader])
            agenda.ready[reader] = later(agenda.ready[reader], arrives)
            agenda.waiting[reader] -= 1
            if not agenda.waiting[reader]:
                _announce(tables, agenda, queues, reader)
    return float(later(start + agenda.path[op], finish + agenda.work_left[device]))


@step
def _call_rivals(agenda: Agenda, queues: Heaps) -> int:
    """Take the ops of longest path from the device that can start soonest, and say how many."""
    device = 0
    for other in range(len(agenda.soonest)):
        if agenda.soonest[other] < agenda.soonest[device]:
            device = other
    count = min(int(np.int64(queues.size[device])), MAX_RIVALS)
    for rival in range(count):
        agenda.rivals[rival] = pop(queues, np.int64(device))
    return count


@kernel
def sequence(
    tables: Tables,
    assignments: Index,
    planned: Index,
    weights: Singles,
    unit: float,
    agenda: Agenda,
    queues: Heaps,
    random: RandomState,
    greedy: bool,
    out: Sequences,
) -> None:
    """One order for each assignment and the order that the decoder `planned` for it."""
    orders, scores = out
    for sample in range(len(orders)):
        _begin(tables, assignments[sample], planned[sample], agenda, queues)
        end = 0.0
        for here in range(orders.shape[1]):
            count, chosen = _call_rivals(agenda, queues), 0
            if count > 1:
                describe_rivals(tables, agenda, count, unit, end)
                for rival in range(count):
                    op, logit = agenda.rivals[rival], 0.0
                    for feature in range(weights.shape[1]):
                        logit += weights[op, feature] * agenda.features[rival, feature]
                    agenda.chance[rival] = logit
                chosen = draw(agenda.chance, count, random, greedy)
                for rival in range(count if len(scores) else 0):
                    op, surprise = agenda.rivals[rival], np.float32((rival == chosen) - agenda.chance[rival])
                    for feature in range(weights.shape[1]):
                        scores[sample, op, feature] += surprise * agenda.features[rival, feature]
            orders[sample, here] = agenda.rivals[chosen]
            end = later(end, _run(tables, agenda, queues, np.int64(agenda.rivals[chosen]), count))

"""Learned priorities for the order: with the devices fixed, the policy picks each device's next op.

    logit(op) = weights[op] · features(op)

The step is played forward in time. The device that can start soonest chooses among its ready ops
of longest path, and may wait for one whose inputs are still on their way.
"""

from typing import NamedTuple

import numpy as np

from laplacer.cost.tables import Index, Tables
from laplacer.cost.walk import clear, copy_into, duration
from laplacer.heaps import Heaps, new_heaps, pop, push
from laplacer.jit import kernel, routine, step
from laplacer.rl.decoder import Singles
from laplacer.rl.order_features import MAX_RIVALS, Agenda, describe_rivals, free_transfer, trace_paths
from laplacer.rl.softmax import draw
from laplacer.search.random_state import RandomState
from laplacer.search.scheduling.loop import list_scheduler
from laplacer.search.scheduling.partial_schedule import PartialSchedule
from laplacer.timing import later


class Sequencer(NamedTuple):
    weights: Singles  # (ops, features)
    unit: float  # a mean op's seconds
    agenda: Agenda
    queues: Heaps  # each device's ready ops, longest path first
    random: RandomState
    greedy: bool


class Sequences(NamedTuple):
    orders: Index  # (samples, ops)
    scores: Singles  # (samples, ops, features): ∂ log p(order) / ∂ weights; for no ops if it is greedy


_Rule = tuple[Sequencer, Singles]  # with one sample's scores


def new_queues(tables: Tables) -> Heaps:
    """`_begin` shares the room out among the devices."""
    return new_heaps([len(tables.group_of)] + [0] * (len(tables.capacity) - 1))


@routine
def _begin(tables: Tables, assignment: Index, order: Index, agenda: Agenda, queues: Heaps) -> None:
    clear(queues.start)
    for here in range(len(order)):
        op = order[here]
        agenda.device[op], agenda.planned[op] = assignment[tables.group_of[op]], here
        queues.start[agenda.device[op] + 1] += 1
    trace_paths(tables, order, agenda)
    for levels in (agenda.work_left, agenda.work_ready, agenda.end):
        clear(levels)
    for device in range(len(agenda.soonest)):
        agenda.soonest[device] = np.inf
        queues.start[device + 1] += queues.start[device]
    for op in range(len(agenda.device)):
        agenda.work_left[agenda.device[op]] += duration(tables.times, op, agenda.device[op])


@step
def _enqueue(tables: Tables, schedule: PartialSchedule, rule: _Rule, op: int) -> None:
    agenda, ready = rule[0].agenda, 0.0
    device = np.int64(agenda.device[op])
    for read in range(tables.input_start[op], tables.input_start[op + 1]):
        tensor = tables.inputs[read]
        producer = tables.producer[tensor]
        moving = free_transfer(tables, tensor, agenda.device[producer], device)
        ready = later(ready, schedule.finish[producer] + moving)
    push(rule[0].queues, device, -agenda.path[op], op)
    agenda.ready[op] = ready
    agenda.work_ready[device] += duration(tables.times, op, device)
    agenda.soonest[device] = min(agenda.soonest[device], later(ready, schedule.device_free[device]))


@step
def _sample_rival(sequencer: Sequencer, scores: Singles, count: int) -> int:
    weights, agenda = sequencer.weights, sequencer.agenda
    for rival in range(count):
        op, logit = agenda.rivals[rival], 0.0
        for feature in range(weights.shape[1]):
            logit += weights[op, feature] * agenda.features[rival, feature]
        agenda.chance[rival] = logit
    chosen: int = draw(agenda.chance, count, sequencer.random, sequencer.greedy)
    for rival in range(count if len(scores) else 0):
        op, surprise = agenda.rivals[rival], np.float32((rival == chosen) - agenda.chance[rival])
        for feature in range(weights.shape[1]):
            scores[op, feature] += surprise * agenda.features[rival, feature]
    return chosen


@step
def _choose(tables: Tables, schedule: PartialSchedule, rule: _Rule, here: int) -> tuple[int, int]:
    """The device that can start soonest picks one of its ops of longest path. The others queue again."""
    sequencer, scores = rule
    agenda, queues, device, chosen = sequencer.agenda, sequencer.queues, 0, 0
    for other in range(len(agenda.soonest)):
        if agenda.soonest[other] < agenda.soonest[device]:
            device = other
    count = min(int(np.int64(queues.size[device])), MAX_RIVALS)
    for rival in range(count):
        agenda.rivals[rival] = pop(queues, device)
    if count > 1:
        describe_rivals(tables, schedule, agenda, count, sequencer.unit)
        chosen = _sample_rival(sequencer, scores, count)
    agenda.soonest[device] = np.inf
    for rival in range(count):
        if rival != chosen:
            op = np.int64(agenda.rivals[rival])
            push(queues, device, -agenda.path[op], op)
            agenda.soonest[device] = min(agenda.soonest[device], agenda.ready[op])
    return agenda.rivals[chosen], device


@step
def _move_on(tables: Tables, schedule: PartialSchedule, rule: _Rule, op: int) -> None:
    agenda = rule[0].agenda
    device, finish = agenda.device[op], schedule.finish[op]
    agenda.work_left[device] -= duration(tables.times, op, device)
    agenda.work_ready[device] -= duration(tables.times, op, device)
    agenda.soonest[device] = later(agenda.soonest[device], finish)
    certain = later(schedule.start[op] + agenda.path[op], finish + agenda.work_left[device])
    agenda.end[0] = later(agenda.end[0], certain)


_run = list_scheduler(_choose, on_ready=_enqueue, on_placed=_move_on)


@kernel
def sequence(
    tables: Tables,
    schedule: PartialSchedule,
    sequencer: Sequencer,
    assignments: Index,
    planned: Index,
    out: Sequences,
) -> None:
    """One order for each assignment and the order that the decoder `planned` for it."""
    for sample in range(len(out.orders)):
        copy_into(schedule.assignment, assignments[sample])
        _begin(tables, assignments[sample], planned[sample], sequencer.agenda, sequencer.queues)
        _run(tables, schedule, (sequencer, out.scores[sample]))
        copy_into(out.orders[sample], schedule.order)

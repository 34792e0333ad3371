"""Heterogeneous earliest finish time (Topcuoglu, Hariri and Wu, 2002), with insertion."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, Tables, is_allowed
from laplacer.cost.walk import duration
from laplacer.jit import kernel, step
from laplacer.problem.arrays import Floats
from laplacer.search.pipeline import score_schedules
from laplacer.search.scheduling.loop import list_scheduler
from laplacer.search.scheduling.partial_schedule import (
    UNPLACED,
    PartialSchedule,
    free_from,
    inputs_ready,
    new_partial_schedule,
)
from laplacer.search.scheduling.ranked import (
    Ranking,
    fill,
    list_starts,
    order_by_start,
    promise_room,
    ranking_by,
)
from laplacer.search.scheduling.ranks import reads_on_all_devices, thrifty_ranks, upward_ranks
from laplacer.search.tracker import Search
from laplacer.timing import finish_time, later

# A partial schedule only estimates memory, so one that overflows is tried again with less of it.
MEMORY_SHARES = (1.0, 0.97, 0.93, 0.88, 0.8, 0.7, 0.55, 0.01)
_SECONDS_PER_READ = 2e-8  # roughly, for each device


class ListSchedule(NamedTuple):
    assignment: Index
    order: Index
    makespan: float  # by HEFT's own rules, under which transfers never wait for a link


@step
def _choose(tables: Tables, schedule: PartialSchedule, ranking: Ranking, here: int) -> tuple[int, int]:
    """A group goes where its first op ends soonest, of the devices with room; with none, to the emptiest."""
    op = ranking.ops[here]
    group = tables.group_of[op]
    chosen, least = schedule.assignment[group], (np.inf, np.inf)
    if chosen != UNPLACED:
        return op, chosen
    for device in range(len(ranking.capacity)):
        if is_allowed(tables, group, device):
            ready, _, local = inputs_ready(tables, schedule, op, device, False)
            seconds = duration(tables.times, op, device)
            finish = finish_time(ready, free_from(schedule, device, ready, seconds), seconds)
            cost = later(fill(tables, ranking, schedule, group, device, local), 1.0), finish
            if cost < least:
                chosen, least = np.uint32(device), cost
    promise_room(tables, ranking, schedule, op, chosen)
    return op, chosen


_run = list_scheduler(_choose)


@kernel
def _earliest_finish(tables: Tables, schedule: PartialSchedule, ranking: Ranking, starts: Floats) -> None:
    _run(tables, schedule, ranking)
    list_starts(schedule, starts)


def heft_ranking(evaluator: Evaluator) -> Ranking:
    return ranking_by(evaluator, thrifty_ranks(evaluator, upward_ranks(evaluator)))


def heft_schedule(evaluator: Evaluator, ranking: Ranking | None = None) -> ListSchedule:
    ranking, starts = ranking or heft_ranking(evaluator), np.empty(evaluator.graph.num_ops)
    schedule = new_partial_schedule(evaluator.tables, insertion=True, contention=False)
    _earliest_finish(evaluator.tables, schedule, ranking, starts)
    return ListSchedule(schedule.assignment, order_by_start(ranking, starts), float(schedule.finish.max()))


def score_heft(search: Search) -> None:
    """Score HEFT's schedule, with memory held back until one fits. Nothing, if time is too short."""
    evaluator = search.evaluator
    seconds = _SECONDS_PER_READ * reads_on_all_devices(evaluator)
    if not search.may_begin("HEFT", seconds):
        return
    ranking = heft_ranking(evaluator)
    for share in MEMORY_SHARES:
        if not search.may_begin("HEFT with less memory", seconds * (share < 1)):
            return
        assignment, order, makespan = heft_schedule(
            evaluator, ranking._replace(capacity=share * ranking.capacity)
        )
        search.details["heft_makespan"] = makespan
        score_schedules(search, assignment, order)
        if search.exhausted or evaluator.overflow(assignment[None], order[None])[0] == 0:
            return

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
# A tensor that leaves its device is followed by more transfers, which the op that reads it cannot see:
# none, its gradient's way back, or both of those again where the branch joins the others.
_LATER_TRIPS = (0.0, 1.0, 3.0)


class ListSchedule(NamedTuple):
    assignment: Index
    order: Index
    makespan: float  # by the scheduler's own rules


@step
def _choose(
    tables: Tables, schedule: PartialSchedule, rule: tuple[Ranking, float], here: int
) -> tuple[int, int]:
    """A group goes where its first op ends soonest, of the devices with room; with none, to the emptiest."""
    ranking, later_trips = rule
    op = ranking.ops[here]
    group = tables.group_of[op]
    chosen, least = schedule.assignment[group], (np.inf, np.inf)
    if chosen != UNPLACED:
        return op, chosen
    for device in range(len(ranking.capacity)):
        if is_allowed(tables, group, device):
            ready, moving, local = inputs_ready(tables, schedule, op, device, False)
            seconds = duration(tables.times, op, device)
            finish = finish_time(ready, free_from(schedule, device, ready, seconds), seconds)
            finish += later_trips * moving
            cost = later(fill(tables, ranking, schedule, group, device, local), 1.0), finish
            if cost < least:
                chosen, least = np.uint32(device), cost
    promise_room(tables, ranking, schedule, op, chosen)
    return op, chosen


_run = list_scheduler(_choose)


@kernel
def _earliest_finish(
    tables: Tables, schedule: PartialSchedule, rule: tuple[Ranking, float], starts: Floats
) -> None:
    _run(tables, schedule, rule)
    list_starts(schedule, starts)


def heft_ranking(evaluator: Evaluator) -> Ranking:
    return ranking_by(evaluator, thrifty_ranks(evaluator, upward_ranks(evaluator)))


def heft_schedule(
    evaluator: Evaluator, ranking: Ranking | None = None, contention: bool = False, later_trips: float = 0.0
) -> ListSchedule:
    ranking, starts = ranking or heft_ranking(evaluator), np.empty(evaluator.graph.num_ops)
    schedule = new_partial_schedule(evaluator.tables, insertion=True, contention=contention)
    _earliest_finish(evaluator.tables, schedule, (ranking, later_trips), starts)
    return ListSchedule(schedule.assignment, order_by_start(ranking, starts), float(schedule.finish.max()))


def score_heft(search: Search, contention: bool = False) -> None:
    """Score HEFT's schedule, if there is time. With `contention`, a few in which transfers wait for links."""
    if not search.may_begin("HEFT", heft_seconds(search.evaluator)):
        return
    ranking = heft_ranking(search.evaluator)
    _score_until_it_fits(search, ranking, contention, _LATER_TRIPS[0])
    for trips in _LATER_TRIPS[1:] if contention else ():
        if not search.exhausted and search.has_time_for(heft_seconds(search.evaluator)):
            _score_until_it_fits(search, ranking, contention, trips)


def _score_until_it_fits(search: Search, ranking: Ranking, contention: bool, later_trips: float) -> None:
    """Each schedule that overflows is followed by one with more memory held back."""
    evaluator = search.evaluator
    for share in MEMORY_SHARES:
        if not search.may_begin("HEFT with less memory", heft_seconds(evaluator) * (share < 1)):
            return
        assignment, order, makespan = heft_schedule(
            evaluator, ranking._replace(capacity=share * ranking.capacity), contention, later_trips
        )
        if not contention:
            search.details["heft_makespan"] = makespan
        score_schedules(search, assignment, order)
        if search.exhausted or evaluator.overflow(assignment[None], order[None])[0] == 0:
            return


def heft_seconds(evaluator: Evaluator) -> float:
    """Roughly how long one schedule takes."""
    return _SECONDS_PER_READ * reads_on_all_devices(evaluator)

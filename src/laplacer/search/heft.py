"""Heterogeneous earliest finish time (Topcuoglu, Hariri and Wu, 2002), with insertion."""

from typing import NamedTuple

import numpy as np

from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index, Tables, is_allowed
from laplacer.cost.walk import duration
from laplacer.jit import kernel
from laplacer.problem.arrays import Floats
from laplacer.search.gaps import find_gap
from laplacer.search.partial_schedule import (
    UNPLACED,
    PartialSchedule,
    fill,
    inputs_ready,
    new_partial_schedule,
    put,
    reset_schedule,
)
from laplacer.search.pipeline import score_schedules
from laplacer.search.ranks import (
    Walk,
    order_by_start,
    reads_on_all_devices,
    thrifty_ranks,
    upward_ranks,
    walk_by,
)
from laplacer.search.tracker import Search
from laplacer.timing import later

# A partial schedule only estimates memory, so one that overflows is tried again with less of it.
MEMORY_SHARES = (1.0, 0.97, 0.93, 0.88, 0.8, 0.7, 0.55, 0.01)
_SECONDS_PER_READ = 2e-8  # roughly, for each device


class ListSchedule(NamedTuple):
    assignment: Index
    order: Index
    makespan: float  # by HEFT's own rules, under which transfers never wait for a link


@kernel
def _earliest_finish(
    tables: Tables, walk: Walk, schedule: PartialSchedule, assignment: Index, keys: Floats
) -> None:
    """A group goes where its first op ends soonest, of the devices with room; with none, to the emptiest."""
    reset_schedule(tables, schedule, assignment)
    for here in range(len(walk.ops)):
        op = walk.ops[here]
        group = tables.group_of[op]
        chosen, least = assignment[group], (np.inf, np.inf)
        for device in range(len(walk.capacity) if chosen == UNPLACED else 0):
            if is_allowed(tables, group, device):
                ready, _, local = inputs_ready(tables, walk, schedule, assignment, op, device, False)
                seconds = duration(tables.times, op, device)
                gap = find_gap(schedule.gaps, device, ready, seconds, True)
                finish = later(ready, schedule.gaps.begin[device, gap]) + seconds
                cost = later(fill(tables, walk, schedule, group, device, local), 1.0), finish
                if cost < least:
                    chosen, least = np.uint32(device), cost
        keys[here] = put(tables, walk, schedule, assignment, op, chosen)


def heft_walk(model: CostModel) -> Walk:
    return walk_by(model, thrifty_ranks(model, upward_ranks(model)), contention=False)


def heft_schedule(model: CostModel, walk: Walk | None = None) -> ListSchedule:
    walk, schedule = walk or heft_walk(model), new_partial_schedule(model.tables)
    assignment, keys = np.empty(model.graph.num_groups, np.uint32), np.empty(model.graph.num_ops)
    _earliest_finish(model.tables, walk, schedule, assignment, keys)
    return ListSchedule(assignment, order_by_start(walk, keys), float(schedule.finish.max()))


def score_heft(search: Search) -> None:
    """Score HEFT's schedule, with memory held back until one fits. Nothing, if time is too short."""
    model = search.model
    seconds = _SECONDS_PER_READ * reads_on_all_devices(model)
    if not search.may_begin("HEFT", seconds):
        return
    walk = heft_walk(model)
    for share in MEMORY_SHARES:
        if not search.may_begin("HEFT with less memory", seconds * (share < 1)):
            return
        assignment, order, makespan = heft_schedule(model, walk._replace(capacity=share * walk.capacity))
        search.details["heft_makespan"] = makespan
        score_schedules(search, assignment, order)
        if search.exhausted or model._overflow(assignment[None], order[None])[0] == 0:
            return

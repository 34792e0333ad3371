"""The list scheduler: it places one ready op after another, wherever its rule of choice says."""

from collections.abc import Callable
from typing import Any

import numpy as np

from laplacer.cost.tables import Tables
from laplacer.jit import routine, step
from laplacer.search.scheduling.partial_schedule import PartialSchedule, put, reset_schedule

Part = Callable[..., Any]


@step
def _ignore(tables: Tables, schedule: PartialSchedule, rule: Any, op: int) -> None:
    return


def _placing(on_ready: Part, on_placed: Part) -> Part:
    def place(tables: Tables, schedule: PartialSchedule, rule: Any, here: int, op: int, device: int) -> None:
        schedule.order[here] = op
        put(tables, schedule, op, device)
        on_placed(tables, schedule, rule, op)
        for output in range(tables.output_start[op], tables.output_start[op + 1]):
            tensor = tables.outputs[output]
            for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                reader = np.int64(tables.readers[read])
                slot = tables.input_start[reader] + schedule.produced[reader]
                schedule.inbox[slot] = tensor
                schedule.produced[reader] += 1
                if slot + 1 == tables.input_start[reader + 1]:
                    on_ready(tables, schedule, rule, reader)

    compiled: Part = step(place)
    return compiled


# One turn of the loop, for a caller that must pause between choices.
place_next = _placing(_ignore, _ignore)


def list_scheduler(choose: Part, *, on_ready: Part = _ignore, on_placed: Part = _ignore) -> Part:
    """Make the compiled routine `run(tables, schedule, rule)`, which fills the schedule.

    `rule` is a named tuple of the rule's own arrays. Each part is compiled, and is called with
    `(tables, schedule, rule)` and one number:

    - `on_ready(..., op)` when the producers of all the op's inputs are placed;
    - `choose(..., here)` returns the ready op that takes this place in the order, and its device;
    - `on_placed(..., op)` when that op is in the schedule.

    A group that has a device in `schedule.assignment` must stay on it.
    """
    place = _placing(on_ready, on_placed)

    def run(tables: Tables, schedule: PartialSchedule, rule: Any) -> None:
        reset_schedule(tables, schedule)
        for source in range(len(schedule.order)):
            if tables.input_start[source] == tables.input_start[source + 1]:
                on_ready(tables, schedule, rule, source)
        for here in range(len(schedule.order)):
            chosen, device = choose(tables, schedule, rule, here)
            place(tables, schedule, rule, here, chosen, device)

    compiled: Part = routine(run)
    return compiled

"""The stream model: ops issued in program order to one stream per device, as PyTorch does on CUDA."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost import bounds, lanes
from laplacer.cost.model import CostModel, evaluator_of
from laplacer.cost.protocol import Capabilities
from laplacer.cost.tables import Index, Tables
from laplacer.cost.tasks import TimedTasks, time_tasks
from laplacer.cost.threads import over_rows
from laplacer.cost.timeline import Timeline
from laplacer.cost.walk import new_walk_times, simulate_each
from laplacer.lowering import Tasks
from laplacer.problem.arrays import Floats, ints

_FEWEST_FOR_LANES = 4


class Simulator(CostModel):
    """Step times and memory of batches of assignments: `Simulator(graph, cluster, microbatches=None)`.

    With micro-batches, `graph` is the split graph: orders list every op once per micro-batch.
    """

    name = "stream"
    _built_in_rules = Capabilities(time_rule="stream", memory_rule="stream")
    _compiled: tuple[Index, lanes.CompiledOrder] | None = None

    def _step_times(self, assignments: Index, orders: Index) -> Floats:
        if len(orders) == 1 and len(assignments) >= _FEWEST_FOR_LANES and lanes.has_room(self.tables):
            return lanes.step_times(self._program(orders[0]), assignments)
        times = np.empty(len(assignments))
        if len(orders) != len(times):
            orders = np.repeat(orders, len(times), axis=0)

        def run(rows: slice) -> None:
            simulate_each(
                self.tables, assignments[rows], orders[rows], new_walk_times(self.tables), times[rows]
            )

        over_rows(run, len(times), 4 * self.graph.num_ops)
        return times

    def _program(self, order: Index) -> lanes.CompiledOrder:
        compiled = self._compiled
        if compiled is None or not np.array_equal(compiled[0], order):
            compiled = self._compiled = (
                order.copy(),
                lanes.compile_order(self.graph, self.tables, ints(order)),
            )
        return compiled[1]

    def timeline(self, assignment: ArrayLike, order: ArrayLike | None = None) -> Timeline:
        """Every op's and transfer's start and finish for one assignment; see `Plan.resolve`."""
        assignments, orders = self._checked([assignment], order)  # type: ignore[arg-type]
        return self._time_tasks(assignments[0], orders[0]).timeline

    def _time_tasks(self, assignment: Index, order: Index) -> TimedTasks:
        tasks = Tasks(self.graph, ints(order), ints(assignment)[self.graph.group_of])
        return time_tasks(tasks, self.cluster, self.tables.times, self.tables.host)

    def _lower_bound(self, tables: Tables) -> float:
        return bounds.lower_bound(self.graph, tables)

    def _plan_fields(self, assignment: Index, order: Index) -> dict[str, Any]:
        timed, fields = self._time_tasks(assignment, order), dict[str, Any]()
        if self.tables.host.threads:
            seconds = np.pad(timed.host_seconds[0], (0, self.cluster.num_devices - timed.host_seconds.size))
            fields |= {"host_seconds": seconds.tolist(), "processes": self.cluster.processes}
        if self.graph.microbatches > 1 and not self._replaced_members:  # one device would not split the batch
            whole = evaluator_of(Simulator(self.graph.whole, self.cluster))
            fields["single_device_time"] = whole.single_device_time()
        if "timeline" in self._replaced_members:
            fields["timeline_peak_memory"] = self.timeline(ints(assignment), ints(order)).peak_memory.tolist()
        elif (
            "peak_memory" not in self._replaced_members
        ):  # else the timeline counts by other rules than the plan
            fields["timeline_peak_memory"] = timed.timeline.peak_memory.tolist()
        return fields

"""The dataflow model: devices run whatever is ready, as in Placeto's simulator of TensorFlow."""

from functools import cached_property
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost import bounds
from laplacer.cost.dataflow_events import Rules, new_event_state, simulate_each, to_microseconds
from laplacer.cost.model import CostModel
from laplacer.cost.protocol import Capabilities
from laplacer.cost.tables import Index, Tables, index
from laplacer.cost.threads import over_rows
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, positions, row_starts
from laplacer.problem.units import LARGEST


class DataflowSimulator(CostModel):
    """Each device runs its ready ops first come, first served, and sends over one bus of its own.

    A device idles `op_gap` seconds after an op, and a bus `bus_gap` after a transfer. Times depend
    on neither the plan's order nor the links' latency. Memory is counted as the stream model counts it.
    """

    name = "dataflow"
    _built_in_rules = Capabilities(uses_order=False, time_rule="dataflow", memory_rule="stream")

    def __init__(
        self,
        graph: Graph,
        cluster: Cluster,
        op_gap: float = 5.7e-6,
        bus_gap: float = 25e-6,
        *,
        microbatches: int | None = None,
    ) -> None:
        for label, gap in (("op_gap", op_gap), ("bus_gap", bus_gap)):
            if not isinstance(gap, Real) or not 0 <= gap <= LARGEST:
                raise LaplacerError(f"{label} = {gap!r}. Give a finite number of seconds, 0 to {LARGEST:g}.")
        super().__init__(graph, cluster, microbatches)
        self.op_gap, self.bus_gap = op_gap, bus_gap

    @cached_property
    def _event_rules(self) -> Rules:
        graph = self.graph
        name_rank = positions(np.array(sorted(range(graph.num_ops), key=graph.op_names.__getitem__)))
        producers, readers = graph.edges
        return Rules(
            microseconds=_microseconds(self.tables.times.seconds),
            bytes_per_microsecond=self.cluster.bandwidth / 1e6,
            op_gap=float(_microseconds(self.op_gap)),
            bus_gap=float(_microseconds(self.bus_gap)),
            name_rank=index(name_rank),
            successor_start=index(row_starts(producers, graph.num_ops)),
            successors=index(readers[np.lexsort((name_rank[readers], producers))]),
            readers=index(readers[np.lexsort((name_rank[readers], graph.read_tensor))]),
        )

    def _step_times(self, assignments: Index, orders: Index) -> Floats:
        times = np.empty(len(assignments))

        def run(rows: slice) -> None:
            simulate_each(
                self.tables, self._event_rules, assignments[rows], new_event_state(self.tables), times[rows]
            )

        over_rows(run, len(times), 8 * self.graph.num_ops)
        return times / 1e6

    def _lower_bound(self, tables: Tables) -> float:
        return bounds.lower_bound(self.graph, tables._replace(latency=0 * tables.latency))


def _microseconds(seconds: ArrayLike) -> Floats:
    times = np.array(seconds, np.float64, order="C")
    to_microseconds(times.reshape(-1))
    return times

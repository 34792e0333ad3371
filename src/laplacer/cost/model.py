"""What every cost model offers, and all that follows from its step times and memory."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.compiled import over_rows
from laplacer.cost.memory import new_ledger, peaks_of_each
from laplacer.cost.plans import check_rules, new_plan, overflow_error
from laplacer.cost.tables import Index, build_tables, index
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Bools, Floats, Ints, as_given
from laplacer.problem.plan import check_order

_CELLS_PER_CHUNK = 100_000  # so that a chunk is still in the cache when its kernel reads it


class CostModel:
    """The checks and derived figures that the built-in cost models share.

    A subclass supplies `_step_times`, and `_peak_memory` unless it counts memory as the stream
    model does. Both get checked arrays; `orders` has one row per assignment, or one row for all.
    """

    name = "custom"
    _uses_order = True

    def __init__(self, graph: Graph, cluster: Cluster, microbatches: int | None = None) -> None:
        if not isinstance(graph, Graph) or not isinstance(cluster, Cluster):
            raise LaplacerError(
                f"expected a Graph and a Cluster, not {type(graph).__name__} and {type(cluster).__name__}. "
                "Make them with load_graph or trace, and load_cluster."
            )
        self.graph = graph if microbatches is None else graph.split_batch(microbatches)
        self.cluster = cluster
        self.order: Ints = self.graph.order
        self.tables = build_tables(self.graph, cluster)
        self.rows_scored = 0  # by `step_times`: the evaluations of a placer that keeps no count

    def _step_times(self, assignments: Index, orders: Index) -> Floats:
        raise NotImplementedError

    def _peak_memory(self, assignments: Index, orders: Index) -> Floats:
        peaks = np.empty((len(assignments), self.cluster.num_devices))

        def run(rows: slice) -> None:
            own = orders if len(orders) == 1 else orders[rows]
            peaks_of_each(self.tables, assignments[rows], own, new_ledger(self.tables), peaks[rows])

        over_rows(run, len(assignments), 4 * self.graph.num_ops)
        return peaks

    def _excess(self, assignments: Index, orders: Index) -> Floats:
        if self._is_roomy:
            return np.zeros(len(assignments))
        return np.maximum(self._peak_memory(assignments, orders) - self.cluster.memory, 0).sum(axis=1)

    def _plan_fields(self, assignment: Index, order: Index) -> dict[str, Any]:
        """A subclass's additions to a plan."""
        return {}

    def lower_bound(self) -> float:
        """A step time that no plan which fits can beat."""
        return 0.0

    def _least_memory(self) -> tuple[float, Floats]:
        """Bytes that every plan needs: over all devices, and on the device of each group."""
        return float(self.tables.state.sum()), self.tables.state

    def step_times(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Floats:
        """Seconds for each row of devices, `(batch, graph.num_groups)`. Memory is ignored."""
        rows, orders = self._rows(assignments), self._order_row(order)
        times, per_chunk = np.empty(len(rows)), 64 * (1 + _CELLS_PER_CHUNK // (64 * rows.shape[1]))

        def run(part: slice) -> None:
            for first in range(part.start, part.stop, per_chunk):
                chunk = slice(first, min(first + per_chunk, part.stop))
                times[chunk] = self._step_times(self._narrowed(rows, chunk), orders)

        over_rows(run, len(rows), self.graph.num_ops)
        self.rows_scored += len(rows)
        return times

    def peak_memory(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Floats:
        """Bytes, `(batch, devices)`."""
        return self._peak_memory(*self._checked(assignments, order))

    def fits(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Bools:
        """Whether each row stays within every device's memory, and obeys the pins and bars."""
        return np.equal(self._overflow(*self._checked(assignments, order)), 0)

    def _score(self, assignments: Index, orders: Index) -> tuple[Floats, Floats]:
        """Step times and overflows, with no check of the arguments: the path that searches take."""
        return self._step_times(assignments, orders), self._overflow(assignments, orders)

    def _overflow(self, assignments: Index, orders: Index) -> Floats:
        """Bytes over capacity as a share of the mean device's, plus 1 per broken pin or bar."""
        overflow: Floats = self._excess(assignments, orders) / self.cluster.memory.mean()
        if self.graph.pinned or self.graph.barred:
            overflow += (~self.tables.obeyed(assignments)).sum(axis=1)
        return overflow

    @cached_property
    def _is_roomy(self) -> bool:
        """Whether the smallest device could hold everything at once."""
        return bool(self.tables.state.sum() + self.tables.size.sum() <= self.cluster.memory.min())

    @cached_property
    def _bound(self) -> float:
        """`lower_bound()`, computed once."""
        return self.lower_bound()

    @cached_property
    def op_seconds(self) -> Floats:
        """`(ops, devices)`."""
        return self.tables.times.on(np.arange(self.cluster.num_devices)[:, None]).T

    @cached_property
    def _total_seconds(self) -> Floats:
        """The time of all ops on each device."""
        return self.tables.times.totals()

    def _checked(self, assignments: ArrayLike, order: ArrayLike | None) -> tuple[Index, Index]:
        """A user's arguments as the arrays that `score` takes."""
        return self._narrowed(self._rows(assignments), slice(None)), self._order_row(order)

    def _rows(self, assignments: ArrayLike) -> np.ndarray:
        rows, groups = as_given(assignments), self.graph.num_groups
        if rows.shape in ((0,), (0, groups)):
            return np.empty((0, groups), np.uint32)
        if rows.ndim != 2 or rows.shape[1] != groups or rows.dtype.kind not in "iu":
            raise LaplacerError(
                f"assignments are {rows.dtype} of shape {rows.shape}. Give ints of shape (batch, {groups}): "
                "one device for each group."
            )
        return rows

    def _narrowed(self, rows: np.ndarray, part: slice) -> Index:
        """Kernels trust every device number, so a bad one must stop here."""
        devices = self.cluster.num_devices
        if rows[part].min(initial=0) < 0 or rows[part].max(initial=0) >= devices:
            row, group = np.argwhere((rows < 0) | (rows >= devices))[0]
            raise LaplacerError(f"assignments[{row}, {group}] is {rows[row, group]}. Use 0 to {devices - 1}.")
        return index(rows[part])

    def _order_row(self, order: ArrayLike | None) -> Index:
        return index(self.order if order is None else check_order(self.graph, order))[None]

    def plan(self, assignment: ArrayLike, order: ArrayLike | None = None) -> Plan:
        """The plan for one device per group. Raises `NoFitError` if it does not fit."""
        assignments, orders = self._checked([assignment], order)  # type: ignore[arg-type]
        graph, tables, device_of = self.graph, self.tables, assignments[0][self.graph.group_of]
        peaks = self._peak_memory(assignments, orders)[0]
        check_rules(graph, tables.obeyed(assignments[0])[graph.group_of], device_of)
        if self._excess(assignments, orders)[0] > 0:
            raise overflow_error(self.cluster, peaks)
        seconds = tables.times.on(device_of)
        fields: dict[str, Any] = {
            "step_time": float(self._step_times(assignments, orders)[0]),
            "bound": self._bound,
            "peak_memory": peaks.tolist(),
            "busy_seconds": np.bincount(device_of, seconds, self.cluster.num_devices).tolist(),
            "single_device_time": float(self._total_seconds.min()),
            "cost_model": self.name,
        }
        fields |= self._plan_fields(assignments[0], orders[0])
        return new_plan(graph, self.cluster, device_of, orders[0], **fields)

"""What every cost model offers, and all that follows from its step times and memory."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.answers import ask, checked, checked_bound
from laplacer.cost.memory import new_ledger, peaks_of_each
from laplacer.cost.op_times import OpTimes
from laplacer.cost.overrides import Overrides
from laplacer.cost.plans import check_rules, new_plan, overflow_error
from laplacer.cost.tables import Index, Tables, build_tables, index
from laplacer.cost.threads import over_rows
from laplacer.errors import LaplacerError, NoFitError
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Bools, Floats, Ints, as_given
from laplacer.problem.plan import check_order

_CELLS_PER_CHUNK = 100_000  # so that a chunk is still in the cache when its kernel reads it
_MOST_SINGLE_DEVICES = 16  # on which a model with times of its own is asked for the whole graph's


class CostModel:
    """The checks and derived figures that the built-in cost models share.

    A built-in model supplies `_step_times`, and `_peak_memory` unless it counts memory as the stream
    model does. Both get checked arrays; `orders` has one row per assignment, or one row for all.
    A user's subclass may override the public members instead, and searches and plans then call those.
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
        self._given_tables = build_tables(self.graph, cluster)
        self.rows_scored = 0  # by `step_times`: the evaluations of a placer that keeps no count

    @cached_property
    def _overrides(self) -> Overrides:
        return Overrides.of(self)

    def _own_tables(self) -> Tables:
        """With the times of `op_seconds`, whoever wrote it."""
        given, devices = self._given_tables, self.cluster.num_devices
        if "op_seconds" not in self._overrides.names:
            return given
        seconds = checked(self, "op_seconds", self.op_seconds, self.graph.num_ops, devices)
        if np.array_equal(seconds, given.times.by_device()):  # it was only read, and so cached
            return given
        columns, column_of = np.unique(seconds, axis=1, return_inverse=True)
        return given._replace(times=OpTimes.listed(columns, column_of.ravel()))

    # Internal, for kernels. Made on first use, since a subclass's `op_seconds` may need its `__init__`.
    tables = cached_property(_own_tables)

    def _step_times(self, assignments: Index, orders: Index) -> Floats:
        raise NotImplementedError

    def _peak_memory(self, assignments: Index, orders: Index) -> Floats:
        peaks = np.empty((len(assignments), self.cluster.num_devices))

        def run(rows: slice) -> None:
            own = orders if len(orders) == 1 else orders[rows]
            peaks_of_each(self.tables, assignments[rows], own, new_ledger(self.tables), peaks[rows])

        over_rows(run, len(assignments), 4 * self.graph.num_ops)
        return peaks

    def _own_times(self, assignments: Index, orders: Index) -> Floats:
        """What `step_times` returns, whoever wrote it."""
        if "step_times" in self._overrides.names:
            return ask(self, "step_times", assignments, orders)
        return self._step_times(assignments, orders)

    def _own_peaks(self, assignments: Index, orders: Index) -> Floats:
        """What `peak_memory` returns, whoever wrote it."""
        if "peak_memory" in self._overrides.names:
            return ask(self, "peak_memory", assignments, orders, self.cluster.num_devices)
        return self._peak_memory(assignments, orders)

    def _peaks_of(self, assignment: ArrayLike, order: ArrayLike | None = None) -> Floats:
        """`_own_peaks` of one unchecked plan."""
        orders = index(self.order if order is None else order)[None]
        peaks: Floats = self._own_peaks(index(assignment)[None], orders)[0]
        return peaks

    def _excess(self, assignments: Index, orders: Index) -> Floats:
        """Bytes over capacity, summed over the devices."""
        if self._is_roomy and not self._overrides.names & {"peak_memory", "_peak_memory"}:
            return np.zeros(len(assignments))
        return np.maximum(self._own_peaks(assignments, orders) - self.cluster.memory, 0).sum(axis=1)

    def _own_excess(self, assignments: Index, orders: Index) -> Floats:
        """`_excess`, but 0 just where `fits` says so, whoever wrote it."""
        excess = self._excess(assignments, orders)
        return (
            self._judged_by(self, excess, assignments, orders) if "fits" in self._overrides.names else excess
        )

    def _judged_by(self, scorer: object, excess: Floats, assignments: Index, orders: Index) -> Floats:
        """The scorer decides what fits; the count of bytes only says by how much a row does not."""
        return np.where(
            ask(scorer, "fits", assignments, orders), 0.0, excess + 0.1 * self.cluster.memory.mean()
        )

    def _plan_fields(self, assignment: Index, order: Index) -> dict[str, Any]:
        """A subclass's additions to a plan."""
        return {}

    def lower_bound(self) -> float:
        """A step time that no plan which fits can beat."""
        overrides, tables = self._overrides, self.tables
        if overrides.time and "lower_bound" not in overrides.names:
            return 0.0  # the built-in arguments say nothing about other times
        if overrides.memory:
            tables = tables._replace(capacity=np.full_like(tables.capacity, np.inf))
        return self._lower_bound(tables)

    def _lower_bound(self, tables: Tables) -> float:
        return 0.0

    def _least_memory(self) -> tuple[float, Floats]:
        """Bytes that every plan needs by the built-in count: on all devices, and on each group's."""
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
        rows, orders = self._checked(assignments, order)
        return np.equal(self._with_broken_rules(self._excess(rows, orders), rows), 0)

    def _score(self, assignments: Index, orders: Index) -> tuple[Floats, Floats]:
        """Step times and overflows, with no check of the arguments: the path that searches take."""
        return self._own_times(assignments, orders), self._overflow(assignments, orders)

    def _overflow(self, assignments: Index, orders: Index) -> Floats:
        return self._with_broken_rules(self._own_excess(assignments, orders), assignments)

    def _with_broken_rules(self, excess: Floats, assignments: Index) -> Floats:
        """Bytes over capacity as a share of the mean device's, plus 1 per broken pin or bar."""
        overflow: Floats = excess / self.cluster.memory.mean()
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
        return checked_bound(self, self.lower_bound())

    @cached_property
    def op_seconds(self) -> Floats:
        """`(ops, devices)`."""
        return self._given_tables.times.by_device()

    @cached_property
    def _total_seconds(self) -> Floats:
        """The time of all ops on each device."""
        return self.tables.times.totals()

    @cached_property
    def _single_device_time(self) -> float:
        """Of the whole graph on the fastest device, memory aside."""
        if not self._overrides.time:
            return float(self._total_seconds.min())
        fastest = np.argsort(self._total_seconds, kind="stable")[:_MOST_SINGLE_DEVICES]
        rows = index(np.repeat(fastest[:, None], self.graph.num_groups, axis=1))
        return float(self._own_times(rows, self._order_row(None)).min())

    @property
    def _label(self) -> str:
        """The name in a plan. Figures by other rules must not pass for the built-in model's."""
        overrides = self._overrides
        is_changed = overrides.time or overrides.memory or self.tables is not self._given_tables
        is_inherited = self.name == vars(overrides.base)["name"] != CostModel.name
        return type(self).__name__ if is_changed and is_inherited else self.name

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
        scored, peaks = self.rows_scored, self._own_peaks(assignments, orders)[0]
        check_rules(graph, tables.obeyed(assignments[0])[graph.group_of], device_of)
        if self._own_excess(assignments, orders)[0] > 0:
            raise overflow_error(self.cluster, peaks)
        step_time, alone = float(self._own_times(assignments, orders)[0]), self._single_device_time
        if step_time == np.inf:
            raise NoFitError(f"the plan takes an infinite time, by {self._label}. Choose other devices.")
        fields: dict[str, Any] = {
            "step_time": step_time,
            "bound": self._bound,
            "peak_memory": peaks.tolist(),
            "busy_seconds": np.bincount(device_of, tables.times.on(device_of), len(peaks)).tolist(),
            "single_device_time": alone if alone < np.inf else None,
            "cost_model": self._label,
        }
        fields |= self._plan_fields(assignments[0], orders[0])
        if self._overrides.time and max(fields["busy_seconds"]) > step_time * (1 + 1e-9):
            fields["busy_seconds"] = []  # the model does not go by these op times
        self.rows_scored = scored
        return new_plan(graph, self.cluster, device_of, orders[0], **fields)

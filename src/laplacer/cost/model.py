"""The public members that the built-in cost models share, and the way from a model to its evaluator."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.answers import ask, checked, checked_bound
from laplacer.cost.arguments import as_rows, checked_rows, narrowed, order_row
from laplacer.cost.evaluator import Evaluator, Scoring
from laplacer.cost.ledger import peaks_of_each
from laplacer.cost.op_times import OpTimes
from laplacer.cost.plans import scored_plan
from laplacer.cost.protocol import Capabilities
from laplacer.cost.tables import Index, Tables, build_tables
from laplacer.cost.threads import over_rows
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import Bools, Floats, Ints

_CELLS_PER_CHUNK = 100_000  # so that a chunk is still in the cache when its kernel reads it
_TIME, _MEMORY = {"step_times", "loads"}, {"fits", "peak_memory"}
_REPLACEABLE = _TIME | _MEMORY | {"lower_bound", "timeline", "plan"}
_DERIVED = ("tables", "_replaced_members", "_bound", "_compiled", "_load_tables", "_event_rules")


class CostModel:
    """The checks and derived figures that the built-in cost models share.

    A built-in model supplies `_step_times`, and `_peak_memory` unless it counts memory as the stream
    model does. Both get checked arrays; `orders` has one row per assignment, or one row for all.
    A user's subclass may override the public members instead, and searches and plans then call those.
    """

    name = "custom"
    _built_in_rules = Capabilities(memory_rule="stream")  # of the class, before a subclass replaces any

    def __init__(self, graph: Graph, cluster: Cluster, microbatches: int | None = None) -> None:
        if not isinstance(graph, Graph) or not isinstance(cluster, Cluster):
            raise LaplacerError(
                f"expected a Graph and a Cluster, not {type(graph).__name__} and {type(cluster).__name__}. "
                "Make them with load_graph or trace, and load_cluster."
            )
        self.graph = graph if microbatches is None else graph.split_batch(microbatches)
        self.cluster = cluster
        self.order: Ints = self.graph.order
        self._tables_as_given = build_tables(self.graph, cluster, self._built_in_rules)
        self.rows_scored = 0  # by `step_times`: the evaluations of a placer that keeps no count

    @cached_property
    def capabilities(self) -> Capabilities:
        """What a search may assume. A rule that a subclass replaces is dropped, unless it sets this too."""
        return self._rules_not_replaced()

    @cached_property
    def op_seconds(self) -> Floats:
        """`(ops, devices)`."""
        return self._tables_as_given.times.by_device()

    def step_times(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Floats:
        """Seconds for each row of devices, `(batch, graph.num_groups)`. Memory is ignored."""
        rows, orders = as_rows(self.graph, assignments), order_row(self.graph, self.order, order)
        times, per_chunk = np.empty(len(rows)), 64 * (1 + _CELLS_PER_CHUNK // (64 * rows.shape[1]))

        def run(part: slice) -> None:
            for first in range(part.start, part.stop, per_chunk):
                chunk = slice(first, min(first + per_chunk, part.stop))
                times[chunk] = self._step_times(narrowed(self.cluster, rows, chunk), orders)

        over_rows(run, len(rows), self.graph.num_ops)
        self.rows_scored += len(rows)
        return times

    def peak_memory(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Floats:
        """Bytes, `(batch, devices)`."""
        return self._peak_memory(*self._checked(assignments, order))

    def fits(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Bools:
        """Whether each row stays within every device's memory, and obeys the pins and bars."""
        evaluator = replace(evaluator_of(self), fits=self._outside_fits())
        return np.equal(evaluator.overflow(*self._checked(assignments, order)), 0)

    def lower_bound(self) -> float:
        """A step time that no plan which fits can beat."""
        capabilities, tables = _capabilities_of(self), self.tables
        if not capabilities.time_rule and "lower_bound" not in self._replaced_members:
            return 0.0  # the built-in arguments say nothing about other times
        if not capabilities.memory_rule:
            tables = tables._replace(capacity=np.full_like(tables.capacity, np.inf))
        return self._lower_bound(tables)

    def plan(self, assignment: ArrayLike, order: ArrayLike | None = None) -> Plan:
        """The plan for one device per group. Raises `NoFitError` if it does not fit."""
        (checked_assignment,), (checked_order,) = self._checked([assignment], order)  # type: ignore[arg-type]
        scored = self.rows_scored
        plan = scored_plan(evaluator_of(self), checked_assignment, checked_order, self._plan_fields)
        self.rows_scored = scored
        return plan

    # What a built-in model supplies.

    def _step_times(self, assignments: Index, orders: Index) -> Floats:
        raise NotImplementedError

    def _peak_memory(self, assignments: Index, orders: Index) -> Floats:
        return peaks_of_each(self.tables, assignments, orders)

    def _lower_bound(self, tables: Tables) -> float:
        return 0.0

    def _plan_fields(self, assignment: Index, order: Index) -> dict[str, Any]:
        """The fields that this model adds to a plan."""
        return {}

    def _outside_fits(self) -> Scoring | None:
        """What decides in place of the peaks whether a plan fits, apart from a subclass's `fits`."""
        return None

    # What follows from a subclass's members. It is worked out on first use, after the subclass's `__init__`.

    def __setattr__(self, name: str, value: Any) -> None:
        """A subclass may replace a member after using the model. What followed from it is then dropped."""
        super().__setattr__(name, value)
        if name in _REPLACEABLE or name == "op_seconds":
            for derived in (*_DERIVED, *["capabilities"] * (name in _TIME | _MEMORY)):
                vars(self).pop(derived, None)

    @cached_property
    def _built_in_class(self) -> type:
        return next(kind for kind in type(self).__mro__ if "_built_in_rules" in vars(kind))

    def _replaces_member(self, member: str) -> bool:
        own, built_in = (getattr(kind, member, None) for kind in (type(self), self._built_in_class))
        return built_in is not None and (member in vars(self) or own is not built_in)

    @cached_property
    def _replaced_members(self) -> frozenset[str]:
        methods = (name for name in _REPLACEABLE if callable(getattr(self, name, None)))
        has_own_times = self.tables is not self._tables_as_given
        return frozenset([*filter(self._replaces_member, methods), *["op_seconds"] * has_own_times])

    def _rules_not_replaced(self) -> Capabilities:
        time, memory = self._built_in_rules.time_rule, self._built_in_rules.memory_rule
        return replace(
            self._built_in_rules,
            time_rule=None if self._replaced_members & _TIME else time,
            memory_rule=None if self._replaced_members & _MEMORY else memory,
        )

    def _own_tables(self) -> Tables:
        """The tables, with a subclass's `op_seconds` in place of the built-in times if it has its own."""
        given, devices = self._tables_as_given, self.cluster.num_devices
        if not self._replaces_member("op_seconds"):
            return given
        seconds = checked(self, "op_seconds", self.op_seconds, self.graph.num_ops, devices)
        if np.array_equal(seconds, given.times.by_device()):  # it was only read, and so cached
            return given
        columns, column_of = np.unique(seconds, axis=1, return_inverse=True)
        return given._replace(times=OpTimes.listed(columns, column_of.ravel()))

    tables = cached_property(_own_tables)  # internal, for kernels

    @cached_property
    def _bound(self) -> float:
        return checked_bound(self, self.lower_bound())

    def _checked(self, assignments: ArrayLike, order: ArrayLike | None) -> tuple[Index, Index]:
        return checked_rows(self.graph, self.cluster, assignments), order_row(self.graph, self.order, order)


def _capabilities_of(model: CostModel) -> Capabilities:
    """A subclass may use the attribute's name for something else."""
    return model.capabilities if isinstance(model.capabilities, Capabilities) else model._rules_not_replaced()


def evaluator_of(model: CostModel) -> Evaluator:
    """It calls the members that a subclass has replaced, and for the rest goes straight to the kernels."""
    replaced, devices, capabilities = (
        model._replaced_members,
        model.cluster.num_devices,
        _capabilities_of(model),
    )

    def member(name: str, built_in: Any, *row_shape: int) -> Any:
        return partial(ask, model, name, row_shape=row_shape) if name in replaced else built_in

    # Figures by other rules must not pass for the built-in model's.
    is_changed = not (capabilities.time_rule and capabilities.memory_rule) or "op_seconds" in replaced
    is_inherited = model.name == model._built_in_class.name != CostModel.name  # type: ignore[attr-defined]
    return Evaluator(
        model=model,
        graph=model.graph,
        cluster=model.cluster,
        order=model.order,
        tables=model.tables,
        capabilities=capabilities,
        is_taken_on_trust=capabilities != model._rules_not_replaced(),
        label=type(model).__name__ if is_changed and is_inherited else model.name,
        replaced=replaced,
        step_times=member("step_times", model._step_times),
        peak_memory=member("peak_memory", model._peak_memory, devices),
        fits=member("fits", model._outside_fits()),
        lower_bound=lambda: model._bound,
    )

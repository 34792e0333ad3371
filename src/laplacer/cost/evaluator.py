"""A cost model as searches see it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.protocol import Capabilities
from laplacer.cost.tables import Index, Tables, index
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, Ints

# From assignments and orders to an answer for each assignment. There is an order for each, or one for all.
Scoring = Callable[[Index, Index], Floats]
_MOST_SINGLE_DEVICES = 16  # on which a model with times of its own is asked for the whole graph's


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluator:
    """Scores plans by a model's rules, whoever wrote them. It trusts its arguments, as kernels do."""

    model: Any  # the cost model itself, for placers from outside
    graph: Graph
    cluster: Cluster
    order: Ints  # the default one
    tables: Tables
    capabilities: Capabilities
    is_taken_on_trust: bool  # whether the capabilities are the word of a model from outside
    label: str  # the model's name in a plan
    replaced: frozenset[str]  # the members of a built-in model that this one has replaced
    step_times: Scoring
    peak_memory: Scoring
    fits: Scoring | None  # None if a plan fits just when its peaks do
    lower_bound: Callable[[], float]

    @property
    def uses_order(self) -> bool:
        return self.capabilities.uses_order

    @property
    def rule(self) -> str | None:
        """The rule by which kernels and solvers can stand in for the model, in both time and memory."""
        time, memory = self.capabilities.time_rule, self.capabilities.memory_rule
        return time if (time, memory) in (("stream", "stream"), ("max_load", "state")) else None

    @cached_property
    def is_roomy(self) -> bool:
        """Whether the smallest device could hold everything at once."""
        return bool(self.tables.most_bytes() <= self.cluster.memory.min())

    @cached_property
    def total_seconds(self) -> Floats:
        """The time of all ops on each device."""
        return self.tables.times.totals()

    def score(self, assignments: Index, orders: Index) -> tuple[Floats, Floats]:
        """Step times and overflows."""
        return self.step_times(assignments, orders), self.overflow(assignments, orders)

    def overflow(self, assignments: Index, orders: Index) -> Floats:
        """Bytes over capacity as a share of the mean device's, plus 1 per broken pin or bar."""
        overflow = np.zeros(len(assignments))
        if not self.is_roomy or "peak_memory" in self.replaced:
            excess = np.maximum(self.peak_memory(assignments, orders) - self.cluster.memory, 0)
            overflow = excess.sum(axis=1) / self.cluster.memory.mean()
        if self.fits:  # it decides; the count of bytes only says by how much a plan does not fit
            overflow = np.where(self.fits(assignments, orders), 0.0, overflow + 0.1)
        if self.graph.pinned or self.graph.barred:
            overflow += (~self.tables.obeyed(assignments)).sum(axis=1)
        return overflow

    def peaks_of(self, assignment: ArrayLike, order: ArrayLike | None = None) -> Floats:
        """Each device's peak memory in one plan."""
        orders = index(self.order if order is None else order)[None]
        peaks: Floats = self.peak_memory(index(assignment)[None], orders)[0]
        return peaks

    def least_memory(self) -> tuple[float, Floats]:
        """Bytes that every plan needs: on all devices together, and on each group's device."""
        graph, state, largest = self.graph, self.tables.state, np.zeros(self.graph.num_groups)
        if self.capabilities.memory_rule == "stream":  # an op's inputs and outputs are on its device together
            inputs = np.bincount(graph.read_op, graph.tensor_bytes[graph.read_tensor], graph.num_ops)
            outputs = np.bincount(graph.tensor_producer, graph.tensor_bytes, graph.num_ops)
            np.maximum.at(largest, graph.group_of, inputs + outputs + self.tables.workspace)
        update = self.tables.update
        return float(state.sum() + max(largest.max(), update.sum())), state + np.maximum(largest, update)

    def single_device_time(self) -> float:
        """The step time of the whole graph on the fastest device, memory aside."""
        if self.capabilities.time_rule and not self.tables.host.threads:
            return float(self.total_seconds.min())
        fastest = np.argsort(self.total_seconds, kind="stable")[:_MOST_SINGLE_DEVICES]
        rows = index(np.repeat(fastest[:, None], self.graph.num_groups, axis=1))
        return float(self.step_times(rows, index(self.order)[None]).min())

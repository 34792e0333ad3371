"""A plan and a proved bound from OR-Tools' CP-SAT."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from laplacer.cost.evaluator import Evaluator
from laplacer.errors import LaplacerError, NoFitError
from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.settings import Share
from laplacer.search import Search
from laplacer.search.annealing import anneal
from laplacer.search.classical import score_classical
from laplacer.search.exact.load import LoadFormulation
from laplacer.search.exact.order import OrderedFormulation, can_order
from laplacer.search.exact.program import Formulation, cp_model
from laplacer.search.exact.stream import WholeFormulation
from laplacer.search.exact.stretches import MOST_OPS, bound_by_stretches

MAX_OPS, MAX_DEVICES, MAX_CHOICES = 5000, 16, 40_000
_MOST_BYTES = 2**60  # the solver counts in 64-bit integers
_MOST_OPS_TO_IMPROVE = 200  # past this, the solver has no hope of beating an annealed plan
_OPTIMAL_WITHIN = 1e-6  # what rounding to whole ticks can cost the bound
_SECONDS_PER_CHOICE = (
    2e-6  # roughly, to state an op on a device or a read on a link, which cannot be cut short
)
_WARM_UP_PER_OP = 2000  # evaluations; a tiny graph should not wait for a share of a long budget


@dataclass(frozen=True, kw_only=True)
class Exact(SearchPlacer):
    """CP-SAT: an optimal plan for a small graph, and a tighter bound for a large one.

    Annealing first gets `warm_up` of the budget, so that the solver has a plan to beat.
    """

    name = "exact"
    uses_start = True
    warm_up: Share = 0.2

    def load(self) -> None:
        cp_model()

    def run(self, search: Search) -> None:
        evaluator = search.evaluator
        _refuse_unless_solvable(evaluator)
        score_classical(search)
        with search.share(self.warm_up):
            search.max_evaluations = min(
                search.max_evaluations, search.evaluations + _WARM_UP_PER_OP * evaluator.graph.num_ops
            )
            anneal(search)
        if evaluator.rule == "max_load":
            _solve(search, LoadFormulation, 1.0)
        else:
            _solve_stream(search)
        if not _is_optimal(search):
            anneal(search)
        search.details["optimal"] = _is_optimal(search)


def _solve_stream(search: Search) -> None:
    """Stretches raise the bound quickest. Only the whole program finds plans, or proves that none fits."""
    evaluator, ops = search.evaluator, search.evaluator.graph.num_ops
    try_whole = ops <= _MOST_OPS_TO_IMPROVE or not search.fits
    if (ops <= MOST_OPS or evaluator.graph.microbatches == 1) and not _is_optimal(search):
        with search.share(0.3 if try_whole else 1.0):
            bound_by_stretches(search, _horizon(search))
    if try_whole:
        _solve(search, WholeFormulation, 0.3 if can_order(evaluator) else 0.7)
    if can_order(evaluator):
        _solve(search, OrderedFormulation, 1.0)


def _refuse_unless_solvable(evaluator: Evaluator) -> None:
    if evaluator.rule is None:
        raise LaplacerError(
            f"exact has no formulation of the cost model {evaluator.label!r}. "
            "Use cost_model=stream or max_load, or placer=anneal."
        )
    ops, devices = evaluator.graph.num_ops, evaluator.cluster.num_devices
    if ops > MAX_OPS or devices > MAX_DEVICES or ops * devices > MAX_CHOICES:
        raise LaplacerError(
            f"{ops:,} ops on {devices} devices are past exact's limit of {MAX_OPS:,} ops (counted once per "
            f"micro-batch), {MAX_DEVICES} devices and {MAX_CHOICES:,} ops x devices. Use placer=anneal."
        )
    if (total := evaluator.tables.state.sum() + evaluator.tables.size.sum()) > _MOST_BYTES:
        raise LaplacerError(f"{total:g} bytes are past exact's limit of {_MOST_BYTES:g}. Use placer=anneal.")


def _is_optimal(search: Search) -> bool:
    bound = max(search.proved_bound, search.evaluator.lower_bound())
    return search.fits and search.incumbent.step_time <= bound * (1 + _OPTIMAL_WITHIN)


def _horizon(search: Search) -> float:
    """The time of a plan that fits, or else a time that every plan stays within."""
    if search.fits:
        return search.incumbent.step_time
    tables = search.evaluator.tables
    slowest = tables.latency.max() + tables.size * tables.seconds_per_byte.max()
    return float(tables.times.by_device().max(axis=1).sum() + slowest.sum() * len(tables.capacity))


def _solve(search: Search, formulation: Callable[[Any, float], Formulation], share: float) -> None:
    if search.exhausted or _is_optimal(search):
        return
    evaluator = search.evaluator
    choices = (
        evaluator.graph.num_ops + len(evaluator.graph.read_op) * evaluator.cluster.num_devices
    ) * evaluator.cluster.num_devices
    if not search.may_begin("CP-SAT on the whole graph", _SECONDS_PER_CHOICE * choices):
        return
    with search.share(share):
        outcome = formulation(evaluator, _horizon(search)).solve(search)
    search.proved_bound = max(search.proved_bound, outcome.bound)
    if outcome.is_infeasible and not search.fits:
        raise NoFitError(
            f"no plan can fit: CP-SAT proved that {search.evaluator.graph.name} overflows a device of "
            f"{search.evaluator.cluster.name} however it is placed. Add memory, or lower the batch size.",
            proved=True,
        )

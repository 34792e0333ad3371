"""What a placer is, and the bookkeeping that the built-in ones share."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

from laplacer.cost.adapter import as_cost_model
from laplacer.cost.model import CostModel
from laplacer.cost.threads import num_threads, using_threads
from laplacer.placers.budget import Budget
from laplacer.placers.settings import check_settings
from laplacer.problem import Cluster, Graph, Plan
from laplacer.search import clock
from laplacer.search.checked_search import CheckedSearch
from laplacer.search.fitting import refuse_if_nothing_fits
from laplacer.search.pipeline import is_pipelined, thrifty_orders
from laplacer.search.tracker import Candidate, Search

Start = Callable[[Search], None]  # scores candidates before the placer runs
_MOST_FOR_CLOSING = 0.5  # of a budget
_SCRATCH_BYTES = 1.5e9  # of all threads together, unless the budget names their number


class Placer(Protocol):
    def place(self, simulator: CostModel, budget: Budget, seed: int) -> Plan:
        """Return a plan that fits, such as `simulator.plan(assignment, order)`."""
        ...


@dataclass(frozen=True, kw_only=True)
class SearchPlacer:
    """Write `run`, and get checked settings, the budget, the search curve and Ctrl-C for free."""

    name: ClassVar[str] = ""
    uses_start: ClassVar[bool] = False  # set it to allow `warm_start`, if `run` goes on from `search.best`

    def __post_init__(self) -> None:
        check_settings(self, f"placer {name_of(self)}")

    def load(self) -> None:
        """Import what `run` needs. The clock stands still meanwhile."""

    def run(self, search: Search) -> None:
        """Score candidates with `search.score` until done, or until `search.exhausted`."""
        raise NotImplementedError

    def place(self, simulator: CostModel, budget: Budget, seed: int) -> Plan:
        return run_search(self, as_cost_model(simulator), budget, seed)


def run_search(
    placer: SearchPlacer, model: CostModel, budget: Budget, seed: int, start: Start | None = None
) -> Plan:
    is_built_in = type(placer).__module__.startswith("laplacer.")
    search = (Search if is_built_in else CheckedSearch)(model, seed, budget.seconds, budget.evaluations)
    refuse_if_nothing_fits(search.evaluator)
    with clock.stopped():
        placer.load()
    if budget.seconds:
        search.max_seconds -= min(
            closing_seconds(model.graph, model.cluster), _MOST_FOR_CLOSING * budget.seconds
        )
    try:
        with using_threads(budget.threads or _threads_that_fit(model.graph, model.cluster)):
            if start:
                start(search)
            placer.run(search)
            if not (is_built_in or search.fits) and is_pipelined(search.evaluator):
                _try_thrifty_orders(search, name_of(placer))
        return search.plan(name_of(placer), False)  # on a first run this compiles, so Ctrl-C may land here
    except KeyboardInterrupt:
        if not search.fits:
            raise
    return search.plan(name_of(placer), True)


def despite_interrupt(finish: Callable[[], Plan]) -> Plan:
    """For the work that follows a search. After a first Ctrl-C it is done again, so that no plan is lost."""
    try:
        return finish()
    except KeyboardInterrupt:
        return replace(finish(), interrupted=True)


def closing_seconds(graph: Graph, cluster: Cluster) -> float:
    """Roughly what making the plan takes after a search: its timeline, its bound and the fingerprints."""
    return 1.5e-6 * (graph.num_ops + len(graph.read_op)) + 5e-8 * cluster.num_devices**2


def _threads_that_fit(graph: Graph, cluster: Cluster) -> int | None:
    """How many threads' scratch arrays fit in `_SCRATCH_BYTES`, or None if those of all threads do."""
    tensors = graph.num_tensors * (20 + cluster.num_devices / 8)
    each = 150 * graph.num_ops + 30 * len(graph.read_op) + tensors + 130 * cluster.num_links
    return max(int(_SCRATCH_BYTES / each), 1) if each * num_threads() > _SCRATCH_BYTES else None


def name_of(placer: Placer) -> str:
    return str(getattr(placer, "name", "") or type(placer).__name__)


def _try_thrifty_orders(search: Search, name: str) -> None:
    """A placer from outside may know nothing of pipelines. Then a thriftier order may spare it a refusal."""
    evaluator, best = search.evaluator, search.incumbent
    for order in thrifty_orders(evaluator, best.assignment):
        (step_time,), (overflow,) = evaluator.score(best.assignment[None], order[None])
        if overflow == 0:
            search.record(Candidate(0.0, step_time, best.assignment, order), 0)
            warnings.warn(
                f"no plan of {name} fits in the order that it gave, so its best one runs with fewer "
                "micro-batches in flight. To choose the order, pass `orders` to search.score.",
                stacklevel=1,
            )
            return

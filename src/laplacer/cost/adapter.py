"""A cost model from outside, with all that searches need filled in."""

from typing import Any, Protocol

from numpy.typing import ArrayLike

from laplacer.cost.answers import ask, checked_bound
from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Bools, Floats


class Scorer(Protocol):
    """All that a cost model of your own needs. It may offer `lower_bound()` too."""

    def step_times(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Floats: ...

    def fits(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Bools: ...


class _Adapted(CostModel):
    """A `Scorer` from outside, with the rest of a cost model filled in."""

    def __init__(self, scorer: Scorer, graph: Graph, cluster: Cluster) -> None:
        super().__init__(graph, cluster)
        self.scorer, self.name = scorer, str(getattr(scorer, "name", type(scorer).__name__))

    def _step_times(self, assignments: Index, orders: Index) -> Floats:
        return ask(self.scorer, "step_times", assignments, orders)

    def lower_bound(self) -> float:
        bound = self.scorer.lower_bound() if hasattr(self.scorer, "lower_bound") else 0.0
        return checked_bound(self.scorer, bound)

    def _excess(self, assignments: Index, orders: Index) -> Floats:
        return self._judged_by(self.scorer, super()._excess(assignments, orders), assignments, orders)


def as_cost_model(scorer: Scorer, graph: Graph | None = None, cluster: Cluster | None = None) -> CostModel:
    """A scorer need not keep its `graph` and `cluster` where they are given here."""
    if isinstance(scorer, CostModel):
        return scorer
    for name, given in (("step_times", None), ("fits", None), ("graph", graph), ("cluster", cluster)):
        if given is None and not hasattr(scorer, name):
            raise LaplacerError(
                f"a {type(scorer).__name__} has no `{name}`, so it is no cost model. "
                "Add that, or use laplacer.Simulator(graph, cluster)."
            )
    holder: Any = scorer
    return _Adapted(scorer, graph or holder.graph, cluster or holder.cluster)

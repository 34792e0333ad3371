"""A cost model from outside, with all that searches need filled in."""

from functools import partial
from inspect import getattr_static
from typing import Any

from laplacer.cost.answers import ask, checked_bound
from laplacer.cost.evaluator import Scoring
from laplacer.cost.model import CostModel
from laplacer.cost.protocol import Capabilities, Scorer
from laplacer.cost.tables import Index
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats


class _Adapted(CostModel):
    """A `Scorer` from outside, with the rest of a cost model filled in."""

    _built_in_rules = Capabilities()

    def __init__(self, scorer: Scorer, graph: Graph, cluster: Cluster) -> None:
        super().__init__(graph, cluster)
        self.scorer, self.name = scorer, str(getattr(scorer, "name", type(scorer).__name__))
        # A wrapper that forwards unknown attributes has not promised to follow the rules of what it wraps.
        stated = getattr_static(scorer, "capabilities", None) is not None and scorer.capabilities  # type: ignore[attr-defined]
        if isinstance(stated, Capabilities):
            self.capabilities = stated

    def _step_times(self, assignments: Index, orders: Index) -> Floats:
        return ask(self.scorer, "step_times", assignments, orders)

    def _outside_fits(self) -> Scoring:
        return partial(ask, self.scorer, "fits")

    def lower_bound(self) -> float:
        bound = self.scorer.lower_bound() if hasattr(self.scorer, "lower_bound") else 0.0
        return checked_bound(self.scorer, bound)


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

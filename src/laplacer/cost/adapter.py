"""A cost model from outside, with all that searches need filled in."""

import math
import reprlib
from numbers import Real
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Bools, Floats, as_given


class Scorer(Protocol):
    """All that a cost model of your own needs. It may offer `lower_bound()` too."""

    def step_times(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Floats: ...

    def fits(self, assignments: ArrayLike, order: ArrayLike | None = None) -> Bools: ...


class _Adapted(CostModel):
    """A `Scorer` from outside, with the rest of a cost model filled in."""

    def __init__(self, scorer: Scorer, graph: Graph, cluster: Cluster) -> None:
        super().__init__(graph, cluster)
        self.scorer, self.name = scorer, str(getattr(scorer, "name", type(scorer).__name__))

    def _ask(self, method: str, assignments: Index, orders: Index) -> Floats:
        batches = np.split(assignments.astype(np.int64), len(orders))
        answers = []
        for rows, order in zip(batches, orders, strict=True):
            answer = as_given(getattr(self.scorer, method)(rows, order.astype(np.int64)))
            is_numbers = answer.shape == (len(rows),) and answer.dtype.kind in "biuf"
            if not (is_numbers and (answer >= 0).all()):
                raise LaplacerError(
                    f"{self.name}.{method} returned {reprlib.repr(answer.tolist())} for {len(rows)} rows. "
                    "Return a time, 0 or more, from step_times and a bool from fits, for each row."
                )
            answers.append(answer)
        return np.concatenate(answers).astype(np.float64)

    def _step_times(self, assignments: Index, orders: Index) -> Floats:
        return self._ask("step_times", assignments, orders)

    def lower_bound(self) -> float:
        bound = self.scorer.lower_bound() if hasattr(self.scorer, "lower_bound") else 0.0
        if not (isinstance(bound, Real) and 0 <= float(bound) < math.inf):
            raise LaplacerError(f"{self.name}.lower_bound returned {bound!r}. Return a time, 0 or more.")
        return float(bound)

    def _excess(self, assignments: Index, orders: Index) -> Floats:
        """The scorer decides what fits; the stream model's count only says by how much one does not."""
        estimate = super()._excess(assignments, orders) + 0.1 * self.cluster.memory.mean()
        return np.where(self._ask("fits", assignments, orders), 0.0, estimate)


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

"""A search that checks the assignments and orders that it is given."""

import numpy as np
from numpy.typing import ArrayLike

from laplacer.cost.arguments import checked_rows
from laplacer.errors import LaplacerError
from laplacer.problem.arrays import Floats, as_given
from laplacer.problem.plan import check_order
from laplacer.search.tracker import Search


class CheckedSearch(Search):
    """What a placer from outside gets: kernels trust every index, and would crash on a bad one."""

    def score(self, assignments: ArrayLike, orders: ArrayLike | None = None) -> tuple[Floats, Floats]:
        graph, rows = self.evaluator.graph, as_given(assignments)
        rows = checked_rows(
            graph, self.evaluator.cluster, rows[None] if rows.ndim == 1 and len(rows) else rows
        )
        if orders is not None:
            orders = [check_order(graph, order) for order in np.atleast_2d(as_given(orders))]
            if len(orders) not in (1, len(rows)):
                raise LaplacerError(
                    f"{len(orders)} orders for {len(rows)} assignments. Give one, or one for each."
                )
        return super().score(rows, orders)

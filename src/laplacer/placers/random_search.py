"""The best of many random assignments."""

from dataclasses import dataclass

from laplacer.placers.protocol import SearchPlacer
from laplacer.search import Search
from laplacer.search.reordering import ending_with_orders
from laplacer.search.starts import random_assignments

_OPS_PER_BATCH = 500_000


@dataclass(frozen=True, kw_only=True)
class RandomSearch(SearchPlacer):
    """Uniformly random devices: what any learning has to beat at equal budget."""

    name = "random"

    reorder: bool = False  # anneal the order of the best plan

    def run(self, search: Search) -> None:
        batch = min(4096, 1 + _OPS_PER_BATCH // search.evaluator.graph.num_ops)
        with ending_with_orders(search, self.reorder):
            while not (search.exhausted or search.solved):
                search.score(random_assignments(search, batch))

"""The whole graph on one device."""

from dataclasses import dataclass

import numpy as np

from laplacer.placers.protocol import SearchPlacer
from laplacer.search import Search
from laplacer.search.reordering import ending_with_orders
from laplacer.search.starts import on_one_device


@dataclass(frozen=True, kw_only=True)
class Single(SearchPlacer):
    """The fastest device that holds the graph: the time that every other placer has to beat."""

    name = "single"

    reorder: bool = False  # anneal the order of the best plan

    def run(self, search: Search) -> None:
        with ending_with_orders(search, self.reorder):
            self._try_devices(search)

    def _try_devices(self, search: Search) -> None:
        search.score(on_one_device(search.evaluator))
        evaluator, known = search.evaluator, search.evaluator.capabilities
        if not (known.time_rule and known.memory_rule):  # then only the model knows which device is best
            for device in np.argsort(evaluator.total_seconds, kind="stable").tolist():
                if not (search.exhausted or search.solved):
                    search.score(np.full(evaluator.graph.num_groups, device))

"""The whole graph on one device."""

from dataclasses import dataclass

import numpy as np

from laplacer.placers.protocol import SearchPlacer
from laplacer.search import Search
from laplacer.search.starts import on_one_device


@dataclass(frozen=True, kw_only=True)
class Single(SearchPlacer):
    """The fastest device that holds the graph: the time that every other placer has to beat."""

    name = "single"

    def run(self, search: Search) -> None:
        search.score(on_one_device(search))
        overrides, model = search.model._overrides, search.model
        if overrides.time or overrides.memory:  # then only the model knows which device is best
            for device in np.argsort(model._total_seconds, kind="stable").tolist():
                if not (search.exhausted or search.solved):
                    search.score(np.full(model.graph.num_groups, device))

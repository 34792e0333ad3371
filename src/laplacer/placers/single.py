"""The whole graph on one device."""

from dataclasses import dataclass

from laplacer.placers.protocol import SearchPlacer
from laplacer.search import Search
from laplacer.search.starts import on_one_device


@dataclass(frozen=True, kw_only=True)
class Single(SearchPlacer):
    """The fastest device that holds the graph: the time that every other placer has to beat."""

    name = "single"

    def run(self, search: Search) -> None:
        search.score(on_one_device(search))

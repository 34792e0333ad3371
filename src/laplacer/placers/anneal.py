"""Simulated annealing: the strongest placer that learns nothing."""

from dataclasses import dataclass

from laplacer.placers.protocol import SearchPlacer
from laplacer.search import Search
from laplacer.search.annealing import anneal
from laplacer.search.classical import score_classical, search_blocks
from laplacer.search.room import ending_with_room


@dataclass(frozen=True, kw_only=True)
class Anneal(SearchPlacer):
    """Anneals devices and order, from the best of one device, HEFT, a contiguous split and block moves."""

    name = "anneal"

    def run(self, search: Search) -> None:
        with ending_with_room(search):
            score_classical(search)
            search_blocks(search)
            anneal(search)

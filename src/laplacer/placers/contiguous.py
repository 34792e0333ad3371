"""The best split of a topological order into contiguous stages."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.settings import Count
from laplacer.search import Search
from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.contiguous import score_contiguous
from laplacer.search.room import ending_with_room

_MOST_CELLS = 2e7  # devices * cuts**2; past it, one dynamic program is no longer a matter of milliseconds


@dataclass(frozen=True, kw_only=True)
class Contiguous(SearchPlacer):
    """Dynamic programming over cuts, as in PipeDream (SOSP 2019) and Tarnawski et al. (NeurIPS 2020)."""

    name = "contiguous"
    cuts: Annotated[int, Field(ge=1, le=4096)] = 1024  # candidate cuts; with fewer groups, every cut is tried
    orders: Count = 32  # topological orders to split

    def run(self, search: Search) -> None:
        with ending_with_room(search):
            score_contiguous(search, min(self.cuts, 96))  # a coarse answer first, in case the budget is short
            cuts = min(self.cuts, int((_MOST_CELLS / search.evaluator.cluster.num_devices) ** 0.5))
            score_contiguous(search, cuts, self.orders, shortlist=3)
            fall_back_if_cut_short(search)

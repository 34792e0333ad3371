"""HEFT (Topcuoglu, Hariri and Wu, IEEE TPDS 13(3), 2002)."""

from dataclasses import dataclass

from laplacer.placers.protocol import SearchPlacer
from laplacer.search import Search
from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.scheduling.heft import score_heft
from laplacer.search.starts import on_one_device


@dataclass(frozen=True, kw_only=True)
class Heft(SearchPlacer):
    """By upward rank, each op takes the device and idle gap where it ends soonest and has memory."""

    name = "heft"

    def run(self, search: Search) -> None:
        score_heft(search)
        fall_back_if_cut_short(search)


@dataclass(frozen=True, kw_only=True)
class HeftContention(SearchPlacer):
    """HEFT in which transfers wait for their links. It is never slower than one device that holds it all."""

    name = "heft_contention"

    def run(self, search: Search) -> None:
        score_heft(search, contention=True)
        search.score(on_one_device(search.evaluator))
        fall_back_if_cut_short(search)

"""The cross-entropy method over independent device choices."""

from dataclasses import dataclass
from itertools import count
from typing import Annotated

from pydantic import Field

from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.settings import Share
from laplacer.search import Search
from laplacer.search.cross_entropy import BlockSearch
from laplacer.search.population import alone_then_aided


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(SearchPlacer):
    """The search of Post (Gao et al., NeurIPS 2018), without its policy-gradient steps.

    Each block of groups has a distribution over devices, which moves towards the best samples' choices.
    """

    name = "cem"
    population: Annotated[int, Field(ge=2, le=100_000)] = BlockSearch.population
    elite: Share = BlockSearch.elite
    step: Share = BlockSearch.step  # how far a distribution moves towards the elite's frequencies

    def run(self, search: Search) -> None:
        evolve = BlockSearch(self.population, self.elite, self.step).evolve
        alone_then_aided(search, lambda search, levels, start: evolve(search, levels, start, count()))

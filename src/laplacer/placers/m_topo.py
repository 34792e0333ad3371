"""Baechi's memory-constrained topological placer."""

from dataclasses import dataclass

import numpy as np

from laplacer.placers.protocol import SearchPlacer
from laplacer.problem.arrays import Floats, Ints, ints, positions
from laplacer.search import Search
from laplacer.search.balancing import lasting_bytes, rebalance_until_it_fits
from laplacer.search.contiguous.sequences import program_sequence

_TRIES = 31  # with corrected shares, while the plan does not fit


@dataclass(frozen=True, kw_only=True)
class MTopo(SearchPlacer):
    """m-TOPO (Jeon et al., SoCC 2020): walk a topological order, and fill one device after another.

    A device takes up to its share of all the memory needed, plus the largest group's need.
    """

    name = "m_topo"

    def run(self, search: Search) -> None:
        sequence, memory = program_sequence(search.evaluator), search.evaluator.cluster.memory
        need = lasting_bytes(search.evaluator)[sequence]
        filled = np.concatenate([[0], np.cumsum(need)])

        def fill(factors: Floats) -> Ints:
            caps = np.minimum(factors * (need.sum() * memory / memory.sum() + need.max()), memory)
            ends = [0]
            for cap in caps[:-1]:
                ends.append(int(np.searchsorted(filled, filled[ends[-1]] + cap, side="right")) - 1)
            return ints(np.searchsorted(ends[1:], positions(sequence), side="right"))

        rebalance_until_it_fits(search, fill, _TRIES)

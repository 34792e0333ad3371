"""Baechi's memory-constrained earliest-task-first scheduler."""

from dataclasses import dataclass

import numpy as np

from laplacer.errors import LaplacerError
from laplacer.placers.protocol import SearchPlacer
from laplacer.search import Search
from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.pipeline import score_schedules
from laplacer.search.scheduling.earliest_start import earliest_start_plan

MAX_PAIRS = 200_000_000  # of an op and a device; each may take a slot in two heaps
_SECONDS_PER_PAIR = 8e-8  # roughly
_TRIES = 31  # while the plan does not fit


@dataclass(frozen=True, kw_only=True)
class MEtf(SearchPlacer):
    """m-ETF (Jeon et al., SoCC 2020): place next the op that can start first, on a device with room.

    It reserves only lasting memory. Where the true peak overflows, it runs again with less room there.
    """

    name = "m_etf"

    def run(self, search: Search) -> None:
        evaluator, memory = search.evaluator, search.evaluator.cluster.memory
        if evaluator.graph.num_ops * len(memory) > MAX_PAIRS:
            raise LaplacerError(
                f"m_etf weighs at most {MAX_PAIRS:,} pairs of an op and a device, not "
                f"{evaluator.graph.num_ops:,} x {len(memory):,}. Use fewer devices, or placer=heft."
            )
        capacity = memory.copy()
        for _ in range(_TRIES):
            if not search.may_begin("m-ETF", _SECONDS_PER_PAIR * evaluator.graph.num_ops * len(memory)):
                fall_back_if_cut_short(search)
                return
            assignment, order = earliest_start_plan(evaluator, capacity)
            score_schedules(search, assignment, order)
            if not (search.fits or search.exhausted):
                score_schedules(search, assignment)  # the program's order often frees tensors sooner
            if search.fits or search.exhausted:
                return
            peaks = evaluator.peaks_of(assignment, order)
            capacity *= np.where(
                peaks > memory, np.maximum(0.98 * memory / np.maximum(peaks, memory), 0.7), 1
            )

"""The outer loop of annealing: chains run side by side, cool over the budget, and meet now and then."""

import math
from collections.abc import Sequence
from operator import attrgetter, methodcaller
from typing import Any, Protocol

from laplacer.cost.tables import Index
from laplacer.cost.threads import in_threads
from laplacer.search.tracker import Candidate, Search

Solution = tuple[Index, Index]  # an assignment and an order
_UNLIMITED = 10**9


class Chain(Protocol):
    """One thread's plan, with the moves that change it and the evaluator that scores them."""

    cost: float  # of its present plan

    def advance(self, settings: Any, evaluations: int) -> tuple[Candidate | None, int]:
        """Take Metropolis steps. Returns the best plan met, and the evaluations yet to be counted."""

    def continue_from(self, solution: Solution) -> None: ...


class Annealer(Protocol):
    """How one kind of cost model is annealed."""

    threads: int
    meetings: int  # the budget falls into this many equal parts, and the chains meet between them
    stride: float  # the most evaluations that a chain makes at one temperature

    def new_chain(self, start: Candidate) -> Chain: ...

    def settings(self, progress: float, moves: float, leader: Any) -> Any:
        """For `Chain.advance`, from the share of the budget spent and the moves that a chain will make."""

    def meeting_point(self, leader: Any) -> Solution:
        """Where all chains go on from."""


def cool(search: Search, annealer: Annealer, start: Candidate) -> None:
    threads = annealer.threads
    chains = [annealer.new_chain(start) for _ in range(threads)]
    began, before, leader, met = search.progress, search.evaluations, None, 0
    while not (search.exhausted or search.solved):
        progress = (search.progress - began) / (1 - began)
        moves = (search.evaluations - before) / max(progress, 1e-9) / threads
        leader = _advance(search, annealer, chains, annealer.settings(progress, moves, leader))
        if progress * annealer.meetings > met + 1:
            met, solution = met + 1, annealer.meeting_point(leader)
            for chain in chains:
                chain.continue_from(solution)


def _advance(search: Search, annealer: Annealer, chains: Sequence[Chain], settings: Any) -> Chain:
    """Advance all chains for which the budget has evaluations left. Returns the one of lowest cost."""
    left = search.affordable(_UNLIMITED)
    each = int(min(math.ceil(left / len(chains)), annealer.stride))
    active, advance = chains[: left // each], methodcaller("advance", settings, each)
    for found, used in in_threads(advance, active) if annealer.threads > 1 else map(advance, active):
        search.record(found, used)
    return min(active, key=attrgetter("cost"))

"""The two starts that the population methods share."""

from collections.abc import Callable

from laplacer.problem.plan_summary import UNTRIED
from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.classical import score_classical
from laplacer.search.levels import Levels
from laplacer.search.pipeline import ending_with_schedules
from laplacer.search.tracker import Candidate, Search

Evolve = Callable[[Search, Levels, Candidate | None], None]


def alone_then_aided(search: Search, evolve: Evolve) -> None:
    """Evolve from random plans for half of the budget, and then from the plan that the annealer starts from.

    A population stays near its start, and neither start is always the better one.
    """
    with ending_with_schedules(search):
        _evolve_twice(search, evolve)
        fall_back_if_cut_short(search)


def _evolve_twice(search: Search, evolve: Evolve) -> None:
    levels = Levels(search.evaluator)
    with search.share(0.5):
        evolve(search, levels, None)
    search.details["unaided_step_time"] = search.incumbent.step_time if search.fits else None
    if not (search.exhausted or search.solved):
        seconds = max(search.max_seconds - search.seconds, 1e-6)
        aid = Search(search.model, search.seed, seconds, search.affordable(2**62))
        score_classical(aid)
        search.record(aid.best, aid.evaluations)
        for step in aid.details.get(UNTRIED, ()):
            search.leave_out(step)
        evolve(search, levels, aid.best)

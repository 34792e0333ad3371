"""Simulated annealing: one loop (`loop`, `metropolis`), and moves and evaluators for each kind of model."""

from laplacer.search.annealing.batches import BatchAnnealer
from laplacer.search.annealing.loop import Annealer, cool
from laplacer.search.annealing.max_load import LoadAnnealer
from laplacer.search.annealing.stream import StreamAnnealer
from laplacer.search.tracker import Candidate, Search

__all__ = ["anneal"]

_RIVAL_MARGIN = 1.1


def anneal(search: Search, rival: Candidate | None = None) -> None:
    """Improve the best plan so far with the rest of the budget. A `rival` that is nearly as good races it."""
    if search.exhausted or search.solved:
        return
    best, rule = search.incumbent, search.evaluator.rule
    annealer: Annealer
    if rule == "stream":
        annealer = StreamAnnealer(search, best)
    elif search.evaluator.cluster.num_devices == 1:
        return  # the others change only devices
    else:
        annealer, rival = LoadAnnealer(search) if rule == "max_load" else BatchAnnealer(search), None
    is_close = rival and rival.rank < (best.overflow, _RIVAL_MARGIN * best.step_time)
    cool(search, annealer, best, rival if is_close else None)

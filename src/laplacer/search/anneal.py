"""Local search under any cost model, with the fastest annealer that the model allows."""

from collections.abc import Callable
from functools import partial

from laplacer.cost import Simulator
from laplacer.cost.max_load import MaxLoad
from laplacer.problem.plan_summary import UNTRIED
from laplacer.search.anneal_any import anneal_any
from laplacer.search.anneal_load import anneal_load
from laplacer.search.anneal_stream import anneal_stream
from laplacer.search.balancing import score_quick_plans
from laplacer.search.contiguous.scoring import score_brief_split
from laplacer.search.cross_entropy import BlockSearch
from laplacer.search.heft import score_heft
from laplacer.search.levels import Levels
from laplacer.search.starts import on_one_device
from laplacer.search.tracker import Candidate, Search

_SPLIT_SHARE = 0.4  # of the seconds left
_BLOCK_SHARE = 0.1  # of the budget, at most, for each of two starts
_BLOCK_LEVELS = 3  # finer ones do no better than the annealer
_RIVAL_MARGIN = 1.1


def score_classical(search: Search) -> None:
    """One device, HEFT and the best contiguous split, as far as the budget goes."""
    if not search.exhausted:
        search.score(on_one_device(search))
    steps: dict[str, Callable[[Search], None]] = {
        "HEFT": score_heft,
        "a contiguous split": partial(score_brief_split, share=_SPLIT_SHARE),
    }
    for name, score in steps.items():
        if search.solved:
            return
        if search.exhausted:
            search.leave_out(name)
        else:
            score(search)
    if UNTRIED in search.details:
        score_quick_plans(search)


def search_blocks(search: Search) -> None:
    """Move whole blocks, from the best plan so far and then from nothing.

    The annealer's moves are too small to find a layout such as one recurrent layer to a device.
    """
    if not search.model._overrides.keeps_rules_of(Simulator):
        return
    levels = Levels(search.model)
    for start in (search.incumbent, None):
        with search.share(_BLOCK_SHARE):
            if not (search.exhausted or search.solved):
                BlockSearch().evolve(search, levels, start, range(min(len(levels) - 1, _BLOCK_LEVELS)))


def anneal(search: Search, rival: Candidate | None = None) -> None:
    """Improve the best plan so far with the rest of the budget. A `rival` that is nearly as good races it."""
    if search.exhausted or search.solved:
        return
    if search.model._overrides.keeps_rules_of(Simulator):
        best = search.incumbent
        is_close = rival and rival.rank < (best.overflow, _RIVAL_MARGIN * best.step_time)
        anneal_stream(search, best, rival if is_close else None)
    elif search.model._overrides.keeps_rules_of(MaxLoad):
        anneal_load(search, search.incumbent)
    else:
        anneal_any(search, search.incumbent)

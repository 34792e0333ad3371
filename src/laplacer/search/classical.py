"""The plans that a local search starts from."""

from collections.abc import Callable
from functools import partial

from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.contiguous.scoring import score_brief_split
from laplacer.search.cross_entropy import BlockSearch
from laplacer.search.levels import Levels
from laplacer.search.scheduling.heft import score_heft
from laplacer.search.starts import on_one_device
from laplacer.search.tracker import Search

_SPLIT_SHARE = 0.4  # of the seconds left
_BLOCK_SHARE = 0.1  # of the budget, at most, for each of two starts
_BLOCK_LEVELS = 3  # finer ones do no better than the annealer


def score_classical(search: Search) -> None:
    """One device, HEFT and the best contiguous split, as far as the budget goes."""
    if not search.exhausted:
        search.score(on_one_device(search.evaluator))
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
    fall_back_if_cut_short(search)


def search_blocks(search: Search) -> None:
    """Move whole blocks, from the best plan so far and then from nothing.

    The annealer's moves are too small to find a layout such as one recurrent layer to a device.
    """
    if search.evaluator.rule != "stream":
        return
    levels = Levels(search.evaluator)
    for start in (search.incumbent, None):
        with search.share(_BLOCK_SHARE):
            if not (search.exhausted or search.solved):
                BlockSearch().evolve(search, levels, start, range(min(len(levels) - 1, _BLOCK_LEVELS)))

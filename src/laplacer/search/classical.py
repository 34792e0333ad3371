"""The plans that a local search starts from."""

from collections.abc import Callable
from functools import partial

from laplacer.search.annealing.stream import moves_left
from laplacer.search.balancing import fall_back_if_cut_short
from laplacer.search.contiguous.looped import score_looped_splits
from laplacer.search.contiguous.scoring import score_brief_split, score_thorough_split
from laplacer.search.cross_entropy import BlockSearch
from laplacer.search.layer_split import score_layer_split
from laplacer.search.levels import Levels
from laplacer.search.packing import score_packings
from laplacer.search.pipeline import is_pipelined
from laplacer.search.scheduling.heft import heft_seconds, score_heft
from laplacer.search.side_search import SideSearch
from laplacer.search.starts import on_one_device
from laplacer.search.tracker import Search

_SPLIT_SHARE = 0.4  # of the seconds left
_BLOCK_SHARE = 0.1  # of the budget, at most, for each of two starts
_LOOPED_SHARE, _SIMPLE_SHARE = 0.2, 0.04  # of the budget, at most
_MOVES_PER_OP, _FEWEST_MOVES = 5, 200  # of the annealer, that the budget would allow
_AMPLE_SECONDS, _AMPLE_EVALUATIONS = 2.0, 2000
_SPLIT_EVALUATIONS = 700  # about what the thorough split takes
_SLOW_HEFT_SECONDS = 0.5  # from here on, quicker plans come first
_SECONDS_PER_GROUP = 3e-6  # roughly, for a simple placer to make its first plan
_BLOCK_LEVELS = 3  # finer ones do no better than the annealer


def score_classical(search: Search) -> None:
    """One device, HEFT and the best contiguous split, as far as the budget goes. If large, packings too."""
    if not search.exhausted:
        search.score(on_one_device(search.evaluator))
    if heft_seconds(search.evaluator) > _SLOW_HEFT_SECONDS and not search.exhausted:
        score_packings(search)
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


def score_simple_placers(search: Search, thorough: bool) -> None:
    """Looped pipelines, the plan of `layers` and, if `thorough`, the search of `contiguous`.

    Each costs more than `score_classical`, and is left out where the budget is too short to repay that.
    """
    evaluator = search.evaluator
    if evaluator.is_roomy and not is_pipelined(evaluator):
        return  # stages would only take turns
    seconds, evaluations = search.max_seconds - search.seconds, search.max_evaluations - search.evaluations
    is_ample = seconds >= _AMPLE_SECONDS and evaluations >= _AMPLE_EVALUATIONS
    if not is_ample and moves_left(search) <= max(_MOVES_PER_OP * evaluator.graph.num_ops, _FEWEST_MOVES):
        return
    if is_pipelined(evaluator) and not search.solved:
        with search.share(_LOOPED_SHARE):
            score_looped_splits(search)
    # These go by whether a plan of their own fits, so each gets a search to itself.
    for score in (score_layer_split, *[score_thorough_split] * (thorough and is_ample)):
        if not (search.exhausted or search.solved):
            with search.share(max(_SIMPLE_SHARE, is_ample * _SPLIT_EVALUATIONS / evaluations)):
                if not search.fits or search.has_time_for(_SECONDS_PER_GROUP * evaluator.graph.num_groups):
                    score(SideSearch(search))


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

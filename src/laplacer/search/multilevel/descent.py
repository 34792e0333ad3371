"""The way down from the coarsest level to the real problem. `anneal` and `lpca_gat` both take it."""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

from laplacer.cost.evaluator import Evaluator
from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.search.annealing import anneal, anneal_layout
from laplacer.search.annealing.stream import moves_left
from laplacer.search.classical import score_classical, score_simple_placers, search_blocks
from laplacer.search.multilevel.coarse_model import CoarseModel
from laplacer.search.multilevel.coarse_search import CoarseSearch
from laplacer.search.multilevel.contraction import GroupGraph, by_pair, by_traffic, contract, group_graph
from laplacer.search.multilevel.repeats import score_repeats
from laplacer.search.pipeline import is_pipelined
from laplacer.search.scheduling.heft import score_heft
from laplacer.search.tracker import Search

# For each edge, the log-odds that a good plan cuts it. None if there is no time to say.
CutPredictor = Callable[[Search, GroupGraph], Floats | None]
Start = Callable[[Search], object]  # scores plans to start from

# Chosen on traced and generated graphs other than the benchmarks'. None of these is critical.
_FIRST_PER_DEVICE = 8  # clusters in the coarsest level
_RATIO, _FINEST = 2.5, 0.7  # of a level's clusters to the last one's; the most clusters for each group
# A level's share of the budget grows as a power of its clusters. The real problem's has a weight too.
# On a large graph the middle levels gain most, and in a pipeline the coarse ones, which fix the layout.
_GROUPS, _GROWTH, _LAST_WEIGHT = (2500, 12_000), (0.15, 0.5), (1.5, 0.5)  # up to the first, from the second
_PIPELINE_GROWTH = -0.2
_COOLED = 0.45  # where the cooling begins at every level but the first
_FEWEST_MOVES, _MOVES_PER_OP = 200, 1.0  # that a level must get, to repay the time of making it
_SECONDS_PER_ENTRY = 2e-6  # roughly, to make a level: for each op and each read
_REPEATS_SHARE, _LAYOUT_SHARE = 0.1, 0.35


def search_in_levels(
    search: Search, predict: CutPredictor | None = None, start: Start | None = None, thorough: bool = True
) -> None:
    """Without `predict`, the heaviest traffic is contracted first. `start` is run on the first level.

    Unless `thorough`, it leaves out the slowest start, which takes long for the evaluations that it counts.
    """
    score_classical(search)
    descend(search, predict, start, thorough)


def descend(
    search: Search, predict: CutPredictor | None = None, start: Start | None = None, thorough: bool = True
) -> None:
    """`search_in_levels`, for a search that has already scored the classical plans."""
    evaluator = search.evaluator
    if evaluator.rule != "stream" or evaluator.cluster.num_devices == 1:
        if start:
            start(search)
        anneal(search)
        return
    score_simple_placers(search, thorough)
    if search.exhausted or search.solved:
        return
    groups = group_graph(evaluator)
    odds = predict(search, groups) if predict else None
    edges = by_traffic(groups) if odds is None else np.argsort(odds, kind="stable")

    def cut_chances(labels: Ints) -> csr_array | None:
        return None if odds is None else by_pair(groups, expit(odds), labels)

    is_first, whole = True, evaluator.graph.whole
    for size, share in _levels(search):
        with search.share(share):
            if search.solved or search.exhausted:
                break
            if not search.has_time_for(_SECONDS_PER_ENTRY * (whole.num_ops + len(whole.read_op))):
                continue  # its share goes to the levels that follow
            level = _open_level(search, groups, edges, size, is_first)
            if is_first:
                _score_starts(level, start)
            anneal(level, 0.0 if is_first else _COOLED, cut_chances(level.coarse.group_of))
            level.hand_over(level.incumbent)
            is_first = False
    if is_first:
        _score_starts(search, start)
    with search.share(_REPEATS_SHARE):
        score_repeats(search)
    anneal(search, 0.0 if is_first else _COOLED, cut_chances(ints(np.arange(len(groups.seconds)))))


def level_sizes(evaluator: Evaluator, most: float) -> list[int]:
    """The clusters that each coarse level aims at. A small graph has none; fewer levels lie further apart."""
    first, finest = _FIRST_PER_DEVICE * evaluator.cluster.num_devices, _FINEST * evaluator.graph.num_groups
    wanted = max(math.ceil(math.log(finest / first, _RATIO)), 0)
    count = int(min(wanted, most))
    return [int(first * _RATIO ** (level * wanted / count)) for level in range(count)]


def _levels(search: Search) -> list[tuple[int, float]]:
    """Each coarse level's size, and its share of what is left of the budget when it begins."""
    evaluator, groups = search.evaluator, search.evaluator.graph.num_groups
    moves = max(_FEWEST_MOVES, _MOVES_PER_OP * evaluator.graph.num_ops)
    sizes = level_sizes(evaluator, max(moves_left(search) / moves - 1, 0))
    growth = _PIPELINE_GROWTH if is_pipelined(evaluator) else np.interp(groups, _GROUPS, _GROWTH)
    weights = np.array([*sizes, groups], float) ** growth
    weights[-1] *= np.interp(groups, _GROUPS, _LAST_WEIGHT)
    return list(zip(sizes, weights / np.cumsum(weights[::-1])[::-1], strict=False))


def _open_level(
    search: Search, groups: GroupGraph, edges: np.ndarray, size: int, is_first: bool
) -> CoarseSearch:
    """A level keeps the cuts of the best plan so far, so that it can go on from that very plan.

    The first does so only if they are few. Else a list scheduler's many would leave little to contract.
    """
    best = search.incumbent
    uncut = edges[best.assignment[groups.source[edges]] == best.assignment[groups.target[edges]]]
    is_kept = not is_first or len(edges) - len(uncut) <= 2 * size
    model = CoarseModel(search.evaluator, contract(groups, uncut if is_kept else edges, size))
    level = CoarseSearch(search, model)
    level.score(*model.project(best.assignment, best.order))
    if not is_kept:
        score_classical(level)
    elif is_first and not level.exhausted:
        score_heft(level)
    return level


def _score_starts(search: Search, start: Start | None) -> None:
    search_blocks(search)
    if start:
        start(search)
    if is_pipelined(search.evaluator):
        anneal_layout(search, _LAYOUT_SHARE)

"""The searches that the cut network learns from: long ones to imitate, and short ones to be judged by."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from laplacer.cost import CostModel
from laplacer.cost.threads import Item, Result, num_threads, using_threads
from laplacer.errors import LaplacerError
from laplacer.problem.arrays import Bools, Floats
from laplacer.problem.files import read_json, write_atomic
from laplacer.search import Search, penalized
from laplacer.search.multilevel.contraction import group_graph
from laplacer.search.multilevel.descent import search_in_levels
from laplacer.search.stray_groups import without_strays

LONG, SHORT = 250, 15  # evaluations for each op
_MOST_EVALUATIONS = 450_000
_IDLE_CUT = 1.0003  # a cut that gains less than this factor is not worth imitating


def _searched(model: CostModel, seed: int, effort: int, odds: Floats | None = None) -> Search:
    """In a pipeline each evaluation walks all micro-batches, so it gets fewer."""
    graph = model.graph
    evaluations = min(effort * graph.whole.num_ops // graph.microbatches, _MOST_EVALUATIONS)
    search = Search(model, seed, evaluations=max(evaluations, 1))
    with using_threads(1):
        search_in_levels(search, lambda *_: odds, thorough=False)
    return search


def cuts_of_long_search(model: CostModel, seed: int, kept: Path, effort: int = LONG) -> Bools:
    """Whether its plan cuts each edge of the `GroupGraph`. The answer is kept in a file, for resuming."""
    with suppress(LaplacerError):
        return np.array(read_json(kept), bool)
    search = _searched(model, seed, effort)
    search.max_evaluations, groups = math.inf, group_graph(search.evaluator)
    devices = without_strays(search, groups, search.incumbent, _IDLE_CUT).assignment
    is_cut: Bools = devices[groups.source] != devices[groups.target]
    write_atomic(kept, str(is_cut.astype(int).tolist()))
    return is_cut


def short_search_cost(model: CostModel, seed: int, odds: Floats | None) -> float:
    """The logarithm of the step time that it reaches, with overflow penalised."""
    best = _searched(model, seed, SHORT, odds).incumbent
    return math.log(penalized(np.array(best.step_time), np.array(best.overflow)))


def on_all_cores(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Searches spend their time in kernels, which do not hold the interpreter's lock."""
    pool = ThreadPoolExecutor(num_threads())
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)

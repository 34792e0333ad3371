"""What the population methods share: blocks of groups to change together, and two starts."""

from collections.abc import Callable
from functools import cache

from laplacer.cost.model import CostModel
from laplacer.problem.arrays import Ints, ints
from laplacer.search.anneal import score_classical
from laplacer.search.coarsen import coarse_labels
from laplacer.search.tracker import Candidate, Search

_RATIO, _FEWEST = 4, 12  # of one level's blocks to the next's; in the coarsest level


class Blocks:
    """Ever coarser partitions of the groups, down from the groups themselves. Each is made when first used.

    Where transfers are dear, one group that moves alone only adds two of them. Groups of a block obey the
    same pins and bars.
    """

    def __init__(self, model: CostModel) -> None:
        groups = model.graph.num_groups
        self._sizes = [groups]
        while self._sizes[-1] // _RATIO >= _FEWEST:
            self._sizes.append(self._sizes[-1] // _RATIO)
        self._labels = cache(lambda size: coarse_labels(model, size))

    def level(self, number: int) -> Ints:
        """Each group's block. Level 0 is the coarsest, and the numbers wrap around."""
        return ints(self._labels(self._sizes[-1 - number % len(self._sizes)]))


def alone_then_aided(search: Search, evolve: Callable[[Search, Blocks, Candidate | None], None]) -> None:
    """Evolve from random plans for half of the budget, and then from the plan that the annealer starts from.

    A population stays near its start, and neither start is always the better one.
    """
    blocks = Blocks(search.model)
    with search.share(0.5):
        evolve(search, blocks, None)
    search.details["unaided_step_time"] = search.incumbent.step_time if search.fits else None
    if not (search.exhausted or search.solved):
        seconds = max(search.max_seconds - search.seconds, 1e-6)
        aid = Search(search.model, search.seed, seconds, search.affordable(2**62))
        score_classical(aid)
        search.record(aid.best, aid.evaluations)
        evolve(search, blocks, aid.best)

"""Blocks of groups that a search changes together."""

from functools import cache

from laplacer.cost.model import CostModel
from laplacer.problem.arrays import Ints, ints
from laplacer.search.coarsen import coarse_labels

_RATIO, _FEWEST = 4, 12  # of one level's blocks to the next's; in the coarsest level


class Levels:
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

    def __len__(self) -> int:
        return len(self._sizes)

    def blocks(self, number: int) -> Ints:
        """Each group's block. Level 0 is the coarsest, and the numbers wrap around."""
        return ints(self._labels(self._sizes[-1 - number % len(self._sizes)]))

"""Blocks of groups that a search changes together."""

from laplacer.cost.evaluator import Evaluator
from laplacer.problem.arrays import Ints, ints
from laplacer.search.coarsen import coarse_labels, coarsening_seconds

_FEWEST_PER_DEVICE = 2  # blocks in the coarsest level
_RATIO = 4  # of one level's blocks to the last's


class Levels:
    """Ever finer partitions of the groups, up to the groups themselves. Each is made when first used.

    Where transfers are dear, one group that moves alone only adds two of them. Groups of a block obey the
    same pins and bars.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        groups, size = evaluator.graph.num_groups, _FEWEST_PER_DEVICE * evaluator.cluster.num_devices
        self._sizes = []
        while 2 * size <= groups:
            self._sizes.append(size)
            size *= _RATIO
        self._sizes.append(groups)
        self._evaluator, self._labels = evaluator, dict[int, Ints]()

    def __len__(self) -> int:
        return len(self._sizes)

    def size(self, number: int) -> int:
        """The blocks that a level aims at. Level 0 is the coarsest, and the numbers wrap around."""
        return self._sizes[number % len(self._sizes)]

    def seconds(self, number: int) -> float:
        """Roughly how long `blocks` will take."""
        return 0.0 if self.size(number) in self._labels else coarsening_seconds(self._evaluator)

    def blocks(self, number: int) -> Ints:
        """Each group's block."""
        if (size := self.size(number)) not in self._labels:
            self._labels[size] = coarse_labels(self._evaluator, size)
        return ints(self._labels[size])

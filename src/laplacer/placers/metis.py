"""Balanced partitions with little traffic between them, from METIS."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from laplacer.errors import import_extra
from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.settings import Count
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.search import Search
from laplacer.search.balancing import lasting_bytes, rebalance_until_it_fits

_WEIGHT_UNITS = 10**8  # METIS adds weights up as integers, of 32 bits in some builds
_TRIES = 7  # of each seed, with corrected shares, while it does not fit


@dataclass(frozen=True, kw_only=True)
class Metis(SearchPlacer):
    """Multilevel partitioning (Karypis and Kumar, 1998): cut few bytes, and balance time by device speed.

    While no partition fits, the balanced quantity shifts from time to memory.
    """

    name = "metis"
    seeds: Count = 8  # partitions, of which the best is kept

    def load(self) -> None:
        import_extra("pymetis", "metis")

    def run(self, search: Search) -> None:
        evaluator, traffic, blend = search.evaluator, _traffic(search.evaluator.graph.whole), 0.0
        work = (
            _shares(evaluator.graph.per_group(evaluator.tables.times.seconds.min(axis=1))),
            _shares(lasting_bytes(evaluator)),
        )
        room = _shares(1 / (evaluator.total_seconds + 1e-12)), _shares(evaluator.cluster.memory)
        for seed in search.rng.integers(2**31, size=self.seeds).tolist():
            if search.solved or search.exhausted:
                return
            weights, targets = ((1 - blend) * time + blend * memory for time, memory in (work, room))
            rebalance_until_it_fits(search, partial(_cut, traffic, weights, targets, seed), _TRIES)
            blend = blend if search.fits else min(1.0, blend + 0.5)


def _shares(amounts: Floats) -> Floats:
    return amounts / amounts.sum() if amounts.any() else np.full(len(amounts), 1 / len(amounts))


def _whole_numbers(amounts: Floats) -> np.ndarray:
    return (1 + _shares(amounts) * _WEIGHT_UNITS).astype(np.int64) if len(amounts) else np.zeros(0, np.int64)


def _traffic(graph: Graph) -> csr_array:
    """Bytes between each two groups, either way. A tensor counts once for each group that reads it."""
    count = graph.num_groups
    reads = np.unique(graph.read_tensor.astype(np.int64) * count + graph.group_of[graph.read_op])
    tensor, target = np.divmod(reads, count)
    source = graph.group_of[graph.tensor_producer[tensor]]
    apart = source != target
    sizes = _whole_numbers(graph.tensor_bytes[tensor[apart]])
    one_way = csr_array((sizes, (source[apart], target[apart])), shape=(count, count))
    return csr_array(one_way + one_way.T)


def _cut(traffic: csr_array, weights: Floats, targets: Floats, seed: int, factors: Floats) -> Ints:
    """METIS cannot make empty parts, so only as many devices take part as there are groups with weight."""
    pymetis, targets = import_extra("pymetis", "metis"), targets * factors
    heaviest = np.sort(weights)[::-1]
    rest = np.cumsum(heaviest[::-1])[::-1]
    devices = np.sort(np.argsort(-targets, kind="stable")[: np.count_nonzero(weights)])
    if len(devices) == 1:
        return np.full(len(weights), devices[0], np.int32)
    # A group heavier than one part would leave another part empty: it counts as exactly one.
    fair = (rest[: len(devices)] / np.arange(len(devices), 0, -1)).min()
    partition = pymetis.part_graph(
        len(devices),
        pymetis.CSRAdjacency(traffic.indptr, traffic.indices),
        vweights=_whole_numbers(np.minimum(weights, fair)),
        eweights=traffic.data,
        tpwgts=_shares(targets[devices]).tolist(),
        options=pymetis.Options(seed=seed),
    )
    return ints(devices[np.asarray(partition.vertex_part)])

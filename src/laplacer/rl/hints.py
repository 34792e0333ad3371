"""What the decoder knows about each group before it starts."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.op_times import by_group
from laplacer.cost.tables import Index, index
from laplacer.problem.arrays import Bools, Floats, Ints, floats
from laplacer.search.scheduling.partial_schedule import UNPLACED
from laplacer.search.scheduling.ranks import mean_op_seconds, mean_transfer_seconds


class Hints(NamedTuple):
    """A group's parent sends its first op the most bytes. A chain is a line of only children."""

    unit: float  # the mean op time
    transfer_trips: float  # 2 when training, since a gradient comes back for each activation
    fair_seconds: float  # each device's load if all were equally busy
    group_seconds: Floats  # (groups, columns) of all its ops
    slowdown: Floats  # (devices,) against the fastest of the column
    parent: Index  # (groups,) UNPLACED if none
    only_child: Bools
    chain_seconds: Floats  # (groups,) of the chain from here on, for one micro-batch
    mean_seconds: Floats  # (groups,) of the group alone, for one micro-batch
    offspring_seconds: Floats  # (groups,) of its children's chains
    input_bytes: Floats  # (ops,)
    transfer_seconds: Floats  # (tensors,)
    positions: NDArray[np.float32]  # (groups, components), scaled so that neighbours are about 1 apart
    microbatches: float


def build_hints(evaluator: Evaluator, first_op: Ints, place_in_ranking: Ints) -> Hints:
    """All but the positions, which need the encoder's graph."""
    graph, seconds, transfers = evaluator.graph, mean_op_seconds(evaluator), mean_transfer_seconds(evaluator)
    unit = float(seconds.mean() or transfers.max(initial=0) or 1)
    parent = _parents(evaluator, first_op, place_in_ranking)
    has_parent = parent >= 0
    only_child = has_parent & (np.bincount(parent + 1)[parent + 1] == 1)
    mean_seconds = graph.per_group(seconds) / graph.microbatches
    chain, parents = mean_seconds.tolist(), parent.tolist()
    last_first = np.argsort(-place_in_ranking[first_op])
    for group in last_first[only_child[last_first]].tolist():
        chain[parents[group]] += chain[group]
    return Hints(
        unit=unit,
        transfer_trips=1.0 + bool(graph.backward.any()),
        fair_seconds=float(1 / (1 / np.maximum(evaluator.total_seconds, unit)).sum()),
        group_seconds=by_group(graph, evaluator.tables.times.seconds),
        slowdown=evaluator.tables.times.slowdowns(),
        parent=index(np.where(has_parent, parent, UNPLACED)),
        only_child=only_child,
        chain_seconds=floats(chain),
        mean_seconds=mean_seconds,
        offspring_seconds=floats(np.bincount(parent + 1, chain, graph.num_groups + 1)[1:]),
        input_bytes=floats(np.bincount(graph.read_op, graph.tensor_bytes[graph.read_tensor], graph.num_ops)),
        transfer_seconds=transfers,
        positions=np.zeros((graph.num_groups, 0), np.float32),
        microbatches=float(graph.microbatches),
    )


def _parents(evaluator: Evaluator, first_op: Ints, place_in_ranking: Ints) -> NDArray[np.int64]:
    """-1 for none. Of equal inputs, the one made last counts."""
    graph, (producers, readers) = evaluator.graph, evaluator.graph.edges
    reads = np.flatnonzero(first_op[graph.group_of[readers]] == readers)
    reads = reads[
        np.lexsort((place_in_ranking[producers[reads]], graph.tensor_bytes[graph.read_tensor[reads]]))
    ]
    heaviest = np.full(graph.num_groups, -1)
    np.maximum.at(heaviest, graph.group_of[readers[reads]], np.arange(len(reads)))
    return np.append(graph.group_of[producers[reads]], -1).astype(np.int64)[heaviest]

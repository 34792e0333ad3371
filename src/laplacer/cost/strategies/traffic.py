"""The bytes that one device of each pipeline rank communicates in a step, from the figures that are timed."""

import numpy as np

from laplacer.cost.strategies.layer_costs import PARTS
from laplacer.cost.strategies.step import StrategyStep
from laplacer.cost.strategies.tasks import ALL_REDUCE, GATHER, SCATTER, SEND
from laplacer.cost.strategies.tensor_collectives import tensor_collectives
from laplacer.problem.arrays import Floats, floats


def traffic_of(step: StrategyStep) -> dict[tuple[str, str], Floats]:
    """Each rank's bytes, by the mesh's axis and the kind of collective. Each counts its whole tensor."""
    way, labels, tied = step.way, step.timeline()[0], step.times.costs.tied.trained
    shards, ranks = way.sharding.shards, np.arange(way.pipeline)

    def of_tasks(kind: int) -> Floats:
        return floats(np.bincount(labels.rank, labels.nbytes * (labels.kind == kind), way.pipeline))

    of_ties = floats(tied / shards * np.isin(ranks, ranks[[0, -1]]) * (way.pipeline > 1))
    return {
        # With one shard, these tasks are only the copies of offloading.
        ("data", "all_gather"): of_tasks(GATHER) * (shards > 1),
        ("data", "reduce_scatter"): of_tasks(SCATTER) * (shards > 1),
        ("data", "all_reduce"): of_tasks(ALL_REDUCE) - of_ties,
        **{("tensor", kind): nbytes for kind, nbytes in _among_tensor_ranks(step).items()},
        ("pipeline", "send"): of_tasks(SEND),
        ("pipeline", "all_reduce"): of_ties,
    }


def _among_tensor_ranks(step: StrategyStep) -> dict[str, Floats]:
    stages, by_kind = step.stages, dict[str, Floats]()
    for kind, nbytes, counts in tensor_collectives(step.times.job, step.way):
        by_layer = nbytes * (counts[:3].sum(axis=0) + counts[PARTS.index(stages.kind)] * stages.is_recomputed)
        by_rank = step.by_rank(np.broadcast_to(by_layer, (1, step.way.pipeline, len(by_layer))))
        by_kind[kind] = by_kind.get(kind, 0) + by_rank
    return by_kind

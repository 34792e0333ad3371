"""The collectives of tensor parallelism in each layer, as `runtime/engines/tensor_parallel.py` calls them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from laplacer.cost.strategies.job import Job
from laplacer.lowering.strategies.parallelism import Parallelism
from laplacer.lowering.strategies.schedules import BACKWARD, FORWARD, WEIGHTS
from laplacer.problem.arrays import Floats


class Collectives(NamedTuple):
    kind: str
    nbytes: float
    counts: Floats  # for one micro-batch, as (parts of a layer's work, layers)


def tensor_collectives(job: Job, way: Parallelism) -> list[Collectives]:
    return [each for each in _collectives(job, way) if each.counts.any()]


def _collectives(job: Job, way: Parallelism) -> Iterator[Collectives]:
    costs = job.costs(way.tensor, way.sequence_parallel, way.microbatch_size)
    layers = np.arange(job.anatomy.layers.count)
    by_position = job.anatomy.layers.is_block & way.sequence_parallel  # the model's ends see all positions
    table_share = job.cast_share if job.cast_share and way.sharding.gathers else 1
    for nbytes, counts in costs.all_reduces.items():
        yield Collectives("all_reduce", nbytes * table_share, counts * (layers == 0))
        yield Collectives("all_reduce", nbytes, counts * (layers > 0) * ~by_position)
        yield Collectives("reduce_scatter", nbytes, counts * by_position)
        gathers = counts * by_position
        gathers[WEIGHTS + 1 :] = gathers[FORWARD]  # a recomputation gathers the input of every pair again
        yield Collectives("all_gather", nbytes, gathers)
    if by_position.any() and costs.all_reduces:
        # The last block's result is put together, and so is the gradient of the first block's input.
        for part, block, source in [(FORWARD, -2, -2), (BACKWARD, 1, 0)][: way.schedule.passes]:
            counts = np.zeros(costs.issuing.shape)
            counts[part, block] = 1
            yield Collectives("all_gather", costs.activations.passed_on[source] * way.tensor, counts)

"""Collective tasks: the all-reduce of each bucket of gradients, and the messages and memory that it takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from laplacer.collectives import Algorithm
from laplacer.collectives.costing import Fabric
from laplacer.collectives.schedules import schedule
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, Ints, floats, ints
from laplacer.problem.replication import Reduction

_MOST_BUCKETS = 32  # per device set, if gradients are spread evenly
SMALLEST_BUCKET = 2**20


@dataclass(frozen=True, eq=False)
class Collectives:
    """A row for each bucket, sorted by device set and then in the order that they start."""

    op: Ints  # the one that fills the bucket
    device: Ints
    nbytes: Floats


def gradient_buckets(graph: Graph, order: Ints, device: Ints, bucket_bytes: float) -> Collectives:
    """Each device's gradients, in the order that they are final, cut every `bucket_bytes`."""
    # With micro-batches in any order, a gradient is final after whichever of them runs last.
    gradient_bytes, count = graph.whole.gradient_bytes, graph.whole.num_ops
    last = np.zeros(count, int)
    np.maximum.at(last, order % count, np.arange(len(order)))
    ops, closers, sizes = order[np.sort(last[gradient_bytes > 0])], list[int](), list[float]()
    for holder in np.unique(device[ops]).tolist():
        own = ops[device[ops] == holder]
        filled = np.cumsum(gradient_bytes[own % count])
        ends = np.append(np.arange(bucket_bytes, filled[-1], bucket_bytes), filled[-1])
        closers += own[np.searchsorted(filled, ends)].tolist()
        sizes += np.diff(ends, prepend=0).tolist()
    return Collectives(ints(closers), device[ints(closers)], floats(sizes))


def algorithm_of(reduction: Reduction) -> Algorithm:
    return Algorithm(reduction.algorithm, reduction.radix, reduction.segment_bytes)


def is_left_to_nccl(reduction: Reduction, fabric: Fabric) -> bool:
    """Whether a collective is one of NCCL's kernels, which works in place, and not single messages."""
    return fabric.uses_nccl and reduction.algorithm == "ring"


def finest_bucket(graph: Graph, device_sets: int) -> int:
    even = graph.gradient_bytes.sum() / device_sets / _MOST_BUCKETS
    return 1 << math.ceil(math.log2(max(even, SMALLEST_BUCKET)))


def reserved_bytes(graph: Graph, device_sets: int) -> float:
    """What each device sets aside before placing, so that some reduction always has room."""
    return 2 * min(finest_bucket(graph, device_sets), float(graph.gradient_bytes.sum()))


@dataclass(frozen=True, eq=False)
class Gradients:
    """What any reduction of one placement's gradients would take, found without listing its tasks."""

    fabric: Fabric
    grid: Ints  # the replicas' devices
    nbytes: Floats  # on each device set

    @classmethod
    def of(cls, graph: Graph, device: Ints, cluster: Cluster, grid: Ints) -> "Gradients":
        return cls(Fabric(cluster), grid, floats(np.bincount(device, graph.gradient_bytes, grid.shape[1])))

    def messages(self, reduction: Reduction) -> float:
        """How many messages a step sends. A kernel of NCCL's counts as one for each rank."""
        if is_left_to_nccl(reduction, self.fabric):
            return float(self.grid.shape[0] * self.nbytes.sum() / reduction.bucket_bytes)
        return sum(count * len(messages.step) for _, count, _, messages in self._schedules(reduction))

    def workspace(self, reduction: Reduction) -> Floats:
        """The bytes that each device of the grid needs for the reduction.

        That is one bucket, and the most pieces that arrive to be added in one step.
        """
        workspace = np.zeros(self.grid.shape)
        if is_left_to_nccl(reduction, self.fabric):
            return workspace + np.minimum(self.nbytes, reduction.bucket_bytes)
        for device_set, _, size, messages in self._schedules(reduction):
            arriving = np.zeros((messages.step.max(initial=0) + 1, messages.ranks))
            np.add.at(arriving, (messages.step, messages.target), messages.combines)
            workspace[:, device_set] = size * (1 + arriving.max(axis=0) / messages.pieces)
        return workspace

    def _schedules(self, reduction: Reduction) -> Iterator[tuple[int, float, float, Any]]:
        """Each device set with gradients, its count of buckets, and the largest one's bytes and messages."""
        made = cache(partial(schedule, "all_reduce", algorithm=algorithm_of(reduction)))
        for device_set, total in enumerate(self.nbytes.tolist()):
            if size := min(total, reduction.bucket_bytes):
                hosts = tuple(self.fabric.cluster.host_of[self.grid[:, device_set]].tolist())
                yield device_set, total / size, size, made(size, hosts)

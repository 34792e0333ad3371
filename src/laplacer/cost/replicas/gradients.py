"""Ways to all-reduce a placement's gradients, and the messages and memory that each takes."""

import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from laplacer.collectives import Algorithm, Choice, choose
from laplacer.collectives.schedules import schedule
from laplacer.cost.replicas.layouts import DeviceGrid
from laplacer.cost.replicas.step import algorithm_of
from laplacer.cost.timeline import Timeline
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats
from laplacer.problem.replication import Reduction

_MOST_BUCKETS = 32  # per data-parallel group, if gradients are spread evenly
_SMALLEST_BUCKET = 2**20
_USUAL_MESSAGES = 2**18  # in a step: a reduction with more is not tried
_TREES = ("knomial", "hierarchical")
_SECONDS_PER_MESSAGE = 2e-6  # roughly, to simulate one
_SECONDS_PER_RANK = 1.5e-3  # roughly, to choose a tree and a ring

HasTime = Callable[[float], bool]  # whether there is time for work of about so many seconds


def reserved_bytes(graph: Graph, layout: DeviceGrid) -> float:
    """What each device sets aside, so that some reduction always has room."""
    return 2 * min(_finest_bucket(graph, layout), float(graph.gradient_bytes.sum()))


def _finest_bucket(graph: Graph, layout: DeviceGrid) -> int:
    even = graph.gradient_bytes.sum() / layout.shape[1] / _MOST_BUCKETS
    return 1 << math.ceil(math.log2(max(even, _SMALLEST_BUCKET)))


class Gradients:
    """The gradients on each data-parallel group of `layout`, when one replica is placed as in `alone`."""

    def __init__(self, alone: Timeline, cluster: Cluster, layout: DeviceGrid) -> None:
        self.cluster, self.layout, self._finest = cluster, layout, _finest_bucket(alone.graph.whole, layout)
        self.by_dp_group = np.bincount(alone.device, alone.graph.gradient_bytes, layout.shape[1])

    def reductions(self, spare: Floats, has_time: HasTime) -> Iterator[Reduction]:
        """Bucket sizes, each with the best tree and ring for the data-parallel group with most gradients.

        There is always one, and the buffers of each fit in `spare`, which is shaped as the layout.
        What there is no time to choose or to simulate is left out.
        """
        devices, found, is_hurried = tuple(self.layout[:, self.by_dp_group.argmax()].tolist()), False, False
        sizes = dict.fromkeys(math.ceil(min(self._finest * s, self.by_dp_group.max())) for s in (1, 4, 16))
        for size in filter(None, sizes):
            if not has_time(_SECONDS_PER_RANK * len(devices)):
                is_hurried = True
                break
            choices = [_best_of(_TREES, size, self.cluster, devices)]
            if 2 * len(devices) ** 2 * self.by_dp_group.sum() / size <= _USUAL_MESSAGES:
                choices.append(_best_of(("ring",), size, self.cluster, devices))
            for choice in sorted(choices, key=lambda choice: choice.seconds):
                reduction = _reduction(size, choice.algorithm)
                messages = self.messages(reduction)
                if messages > _USUAL_MESSAGES or (self.buffers(reduction) > spare).any():
                    continue
                if has_time(_SECONDS_PER_MESSAGE * messages):
                    found = True
                    yield reduction
                else:
                    is_hurried = True
        if found:
            return
        plain = self._plain_reductions([*filter(None, sizes)], devices, has_time) if is_hurried else []
        if fitting := next((one for one in plain if (self.buffers(one) <= spare).all()), None):
            yield fitting
        else:  # segments so small that all children's together fit the room set aside
            size = next(iter(sizes)) or _SMALLEST_BUCKET
            segment = size // math.ceil(math.log2(max(len(devices), 2)))
            yield _reduction(size, Algorithm("binomial", 2, max(segment, 1)))

    def _plain_reductions(
        self, sizes: list[int], devices: tuple[int, ...], has_time: HasTime
    ) -> list[Reduction]:
        """Unsegmented ones, which need no choosing. Few large buckets are the quickest to simulate."""
        ranks, hops = len(devices), (devices, devices[1:] + devices[:1])
        latency, bandwidth = self.cluster.latency[hops].max(), self.cluster.bandwidth[hops].min()
        plain = []
        for size in sizes[::-1]:
            ring_is_faster = ranks * latency + size / bandwidth < math.log2(ranks) * (
                latency + size / bandwidth
            )
            ring_messages = 2 * ranks**2 * np.ceil(self.by_dp_group / size).sum()
            if ring_is_faster and has_time(_SECONDS_PER_MESSAGE * ring_messages):
                plain.append(Reduction(size, "ring"))
            plain.append(Reduction(size, "binomial"))
        return plain

    def messages(self, reduction: Reduction) -> float:
        """How many a step sends."""
        return sum(count * len(messages.step) for _, count, _, messages in self._schedules(reduction))

    def buffers(self, reduction: Reduction) -> Floats:
        """Shaped as the layout: one bucket, and the most pieces that arrive to be added in one step."""
        buffers = np.zeros(self.layout.shape)
        for dp_group, _, size, messages in self._schedules(reduction):
            arriving = np.zeros((messages.step.max(initial=0) + 1, messages.ranks))
            np.add.at(arriving, (messages.step, messages.target), messages.combines)
            buffers[:, dp_group] = size * (1 + arriving.max(axis=0) / messages.pieces)
        return buffers

    def _schedules(self, reduction: Reduction) -> Iterator[tuple[int, float, float, Any]]:
        """For each data-parallel group with gradients: its count of buckets, and the largest one.

        That comes as its bytes and its messages.
        """
        made = cache(partial(schedule, "all_reduce", algorithm=algorithm_of(reduction)))
        for dp_group, total in enumerate(self.by_dp_group.tolist()):
            if size := min(total, reduction.bucket_bytes):
                hosts = tuple(self.cluster.host_of[self.layout[:, dp_group]].tolist())
                yield dp_group, total / size, size, made(size, hosts)


@lru_cache(maxsize=64)
def _best_of(among: tuple[str, ...], nbytes: int, cluster: Cluster, devices: tuple[int, ...]) -> Choice:
    return choose("all_reduce", nbytes, cluster, among=among, devices=devices)


def _reduction(bucket_bytes: int, algorithm: Algorithm) -> Reduction:
    name: Any = "binomial" if (algorithm.name, algorithm.radix) == ("knomial", 2) else algorithm.name
    return Reduction(bucket_bytes, name, algorithm.radix, algorithm.segment_bytes)

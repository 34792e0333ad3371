"""The choices that a request leaves open, in the order that they are worth probing."""

from collections.abc import Iterator
from functools import cache
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from laplacer.cost.bounds import longest_paths
from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import index
from laplacer.lowering import Choices
from laplacer.lowering.batch import most_parts
from laplacer.lowering.replicas import grids, topology_order
from laplacer.placers.choices.request import Request
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Ints
from laplacer.problem.graph import MAX_OPS

_MOST_MICROBATCHES = 1024
# Limits for speed's sake. They are lifted while nothing fits.
_USUAL_MICROBATCHES, _USUAL_OPS = 64, 200_000


class Prospect(NamedTuple):
    choices: Choices
    floor: float = 0.0  # no plan with these choices is faster
    guess: float = 0.0  # only decides what is tried first
    is_large: bool = False  # so slow to search that it is tried only while nothing fits
    is_likeliest: bool = False  # of those without replicas

    @property
    def kind(self) -> str:
        """A key of `replication.KINDS`."""
        grid = self.choices.replica_devices
        return "placement" if grid is None else "data_parallel" if grid.shape[1] == 1 else "mixed"

    @property
    def family(self) -> tuple[int, bytes]:
        """Equal for prospects that differ only in their micro-batches."""
        grid = self.choices.replica_devices
        return self.choices.replicas, b"" if grid is None else grid.tobytes()


def prospects(whole: Evaluator, request: Request) -> list[Prospect]:
    """The kinds take turns. Each starts from its plainest choice, and goes on by its guesses."""
    found = sorted(_all_prospects(whole, request), key=lambda prospect: (prospect.is_large, prospect.guess))
    plain, alone, mixed = (
        [prospect for prospect in found if prospect.kind == kind]
        for kind in ("data_parallel", "placement", "mixed")
    )
    widest = max(plain, key=lambda one: (one.choices.replicas, -one.choices.microbatches), default=None)
    plain.sort(key=lambda prospect: prospect is not widest)
    alone[:1] = [prospect._replace(is_likeliest=True) for prospect in alone[:1]]
    if request.replicas == 1:  # with no other kinds to try, there is time to start from the cheapest
        alone.sort(key=lambda prospect: prospect.choices.microbatches)
    else:
        alone.sort(key=lambda prospect: prospect.choices.microbatches > 1)
    return [prospect for prospect in chain(*zip_longest(plain, alone, mixed)) if prospect]


def _all_prospects(whole: Evaluator, request: Request) -> Iterator[Prospect]:
    graph, cluster = whole.graph, whole.cluster
    fastest, most = whole.tables.times.seconds.min(axis=1), most_parts(graph)
    launch = np.minimum(fastest, min(device.launch_overhead for device in cluster.devices))
    host = whole.tables.host
    if host.threads:  # then op times have no launch in them
        launch = np.zeros_like(launch)
    has_floors = whole.capabilities.time_rule == "stream" and "op_seconds" not in whole.replaced

    @cache
    def work_and_path(parts: int) -> tuple[float, float]:
        seconds, length = launch + (fastest - launch) / parts, np.empty(graph.num_ops)
        longest_paths(whole.tables, index(graph.order), seconds, np.zeros(graph.num_tensors), length)
        return seconds.sum(), length.max()

    for grid in _replica_grids(whole, request.replicas):
        replicas, width = (1, cluster.num_devices) if grid is None else grid.shape
        reducing = 0.0 if grid is None else _ring_seconds(cluster, grid, graph.gradient_bytes.sum())
        for count in [request.microbatches] if request.microbatches else _microbatch_counts(whole, replicas):
            if (graph.batch_size or 0) % (replicas * count) == 0 and replicas * count <= most:
                work, path = work_and_path(replicas * count)
                floor, pipeline = max(path, count * work / width), work * (1 + (count - 1) / width)
                # The host takes as long to issue a part of the batch as all of it.
                issuing = count * host.least_seconds(None if grid is None else width)
                floor, pipeline = max(floor, issuing), max(pipeline, issuing)
                computing = (floor + pipeline) / 2  # parallel branches beat a pipeline of stages
                yield Prospect(
                    request.choices(count, grid),
                    floor=floor * has_floors,
                    guess=max(computing, reducing) + min(computing, reducing) / 4,
                    is_large=count > 1
                    and (count > _USUAL_MICROBATCHES or count * graph.num_ops > _USUAL_OPS),
                )


def _replica_grids(whole: Evaluator, replicas: int | None) -> Iterator[Ints | None]:
    """An open count may also leave devices idle, to stay on fast links."""
    if replicas in (None, 1):
        yield None
    if replicas == 1:
        return
    batch, devices = whole.graph.batch_size, whole.cluster.num_devices
    line = topology_order(whole.cluster, whole.total_seconds)
    for count in (
        [replicas] if replicas else [r for r in range(2, devices + 1) if (batch or devices) % r == 0]
    ):
        widest = devices // count
        narrower = [] if replicas else [2**power for power in range((widest - 1).bit_length())]
        for width in (widest, *narrower):
            yield from grids(line, count, width)


def counts_to_try(graph: Graph) -> Iterator[int]:
    """1, then each first divisor of the batch that doubles the last, and the largest divisor allowed."""
    limit = int(min(_MOST_MICROBATCHES, MAX_OPS // graph.num_ops, most_parts(graph)))
    divisors = [
        count for count in range(1, limit + 1) if (graph.batch_size or _MOST_MICROBATCHES) % count == 0
    ]
    last = 0
    for count in divisors:
        if count >= 2 * last or count == divisors[-1]:
            yield (last := count)


def _microbatch_counts(whole: Evaluator, replicas: int) -> list[int]:
    """With replicas, also the count that leaves single samples."""
    if not whole.uses_order:  # then there is no pipeline to fill
        return [1]
    counts, share = list(counts_to_try(whole.graph)), (whole.graph.batch_size or 0) // replicas
    return sorted({*counts, share}) if 0 < share < counts[-1] else counts


def _ring_seconds(cluster: Cluster, grid: Ints, gradients: float) -> float:
    """The busiest link's time if each device set reduced an equal share of gradients in a ring."""
    (replicas, width), pairs = grid.shape, (grid.ravel(), np.roll(grid, -1, axis=0).ravel())
    carried = 2 * (replicas - 1) / replicas * gradients / width
    links = np.unique(cluster.link_of[pairs], return_inverse=True)[1]
    return float(np.bincount(links, carried / cluster.bandwidth[pairs]).max())

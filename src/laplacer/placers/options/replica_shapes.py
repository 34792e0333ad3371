"""The ways to divide a cluster and a batch among replicas, most promising first."""

from functools import cache
from typing import NamedTuple

import numpy as np

from laplacer.cost import Simulator
from laplacer.cost.bounds import longest_paths
from laplacer.cost.replicas.layouts import DeviceGrid, layouts, topology_order
from laplacer.cost.tables import index
from laplacer.placers.options.batch_splits import most_parts
from laplacer.placers.options.microbatches import counts_to_try
from laplacer.problem import Cluster, Graph


class Shape(NamedTuple):
    layout: DeviceGrid
    microbatches: int
    floor: float  # no plan of this shape is faster
    guess: float  # only decides what is tried first

    @property
    def kind(self) -> str:
        """A key of `replication.KINDS`."""
        replicas, dp_groups = self.layout.shape
        return "placement" if replicas == 1 else "data_parallel" if dp_groups == 1 else "mixed"


def shapes(whole: Simulator, replicas: int | None, microbatches: int | None) -> list[Shape]:
    """`None` leaves a count open. Open replicas may also leave devices idle, to stay on fast links."""
    graph, cluster = whole.graph, whole.cluster
    batch, devices = graph.batch_size, cluster.num_devices
    line, fastest = topology_order(cluster, whole._total_seconds), whole.tables.times.seconds.min(axis=1)
    launch = np.minimum(fastest, min(device.launch_overhead for device in cluster.devices))
    gradients, most = graph.gradient_bytes.sum(), most_parts(graph)

    @cache
    def work_and_path(parts: int) -> tuple[float, float]:
        seconds, length = launch + (fastest - launch) / parts, np.empty(graph.num_ops)
        longest_paths(whole.tables, index(graph.order), seconds, np.zeros(graph.num_tensors), length)
        return seconds.sum(), length.max()

    found = []
    for count in (
        [replicas] if replicas else [r for r in range(1, devices + 1) if (batch or devices) % r == 0]
    ):
        splits = [microbatches] if microbatches else _microbatch_counts(graph, count)
        widest = devices // count
        narrower = [] if replicas or count == 1 else [2**power for power in range((widest - 1).bit_length())]
        for dp_groups in (widest, *narrower):
            for layout in layouts(line, count, dp_groups):
                reducing = _ring_seconds(cluster, layout, gradients)
                for split in (m for m in splits if (batch or 0) % (count * m) == 0 and count * m <= most):
                    work, path = work_and_path(count * split)
                    floor, pipeline = (
                        max(path, split * work / dp_groups),
                        work * (1 + (split - 1) / dp_groups),
                    )
                    computing = (floor + pipeline) / 2  # parallel branches beat a pipeline of stages
                    guess = max(computing, reducing) + min(computing, reducing) / 4
                    found.append(Shape(layout, split, floor, guess))
    return sorted(found, key=lambda shape: shape.guess)


def _microbatch_counts(graph: Graph, replicas: int) -> list[int]:
    """Those that `microbatches="auto"` tries, and the one that leaves single samples."""
    share = graph.batch_size and graph.batch_size // replicas
    counts = list(counts_to_try(graph))
    return sorted({*counts, share}) if share and share < counts[-1] else counts


def _ring_seconds(cluster: Cluster, layout: DeviceGrid, gradients: float) -> float:
    """The busiest link's time if each data-parallel group reduced an equal share of gradients in a ring."""
    (replicas, dp_groups), pairs = layout.shape, (layout.ravel(), np.roll(layout, -1, axis=0).ravel())
    carried = 2 * (replicas - 1) / replicas * gradients / dp_groups
    links = np.unique(cluster.link_of[pairs], return_inverse=True)[1]
    return float(np.bincount(links, carried / cluster.bandwidth[pairs]).max())

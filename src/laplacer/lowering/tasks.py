"""The tasks of one step: compute, copies and collectives."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laplacer.lowering.buffers import Buffers, buffers_of
from laplacer.lowering.collectives import Collectives, gradient_buckets
from laplacer.lowering.copies import Copies, copies_of
from laplacer.problem import Graph
from laplacer.problem.arrays import Ints, ints
from laplacer.problem.replication import Reduction


@dataclass(frozen=True, eq=False)
class Tasks:
    """One replica's tasks. Every replica runs the same ones, on its own row of `replica_devices`.

    | task | holds | waits for |
    | issuing an op | a thread of the host | the op before it on that thread |
    | compute: an op of `graph` | its device | its issuing, its inputs, and the op before it on its device |
    | copy | its link | its producer, and the copy before it on its link |
    | collective | the links of its messages | the op that fills its bucket, and its device's bucket before |
    """

    graph: Graph
    order: Ints
    device: Ints  # by op. With replicas, a column of `replica_devices`
    replica_devices: Ints | None = None
    reduction: Reduction | None = None

    @cached_property
    def grid(self) -> Ints:
        """`replica_devices`, or else the one row of all the devices in use."""
        return ints(
            [np.arange(self.device.max() + 1)] if self.replica_devices is None else self.replica_devices
        )

    @cached_property
    def copies(self) -> Copies:
        return copies_of(self.graph, self.order, self.device)

    @cached_property
    def collectives(self) -> Collectives:
        if self.reduction is None or len(self.grid) == 1:
            return Collectives(ints([]), ints([]), np.zeros(0))
        return gradient_buckets(self.graph, self.order, self.device, self.reduction.bucket_bytes)

    @cached_property
    def buffers(self) -> Buffers:
        return buffers_of(self.graph, self.order, self.device, self.copies)

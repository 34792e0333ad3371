"""A plan's step as rows of spans: what the page, the trace and the plots all draw."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from laplacer.errors import escape_controls
from laplacer.problem import Cluster, Plan
from laplacer.problem.arrays import Bools, Floats, Ints

MOST_DRAWN = 500_000  # spans on devices; a browser gets slow with more
FORWARD, BACKWARD, TRANSFER, ALL_REDUCE, SHARDING = range(5)
KINDS = ("forward", "backward", "transfer", "all-reduce", "gather or scatter")
KIND_COLORS, CRITICAL_COLOR = ("#4477aa", "#66ccee", "#ccaa33", "#aa3377", "#88bb77"), "#dd3322"
DEVICE_COLORS = ("#4477aa", "#ee7733", "#228833", "#aa3377", "#66ccee", "#ccbb44", "#ee6677", "#888888")


class Track(NamedTuple):
    """What one device, link or all-reduce does, in time order. The arrays run in parallel."""

    label: str
    start: Floats
    finish: Floats
    kind: Ints
    op: Ints  # the op, or the producer of what is sent, as micro-batch × len(names) + its index in `names`
    nbytes: Floats  # that the op puts out, or that are sent
    critical: Bools

    @property
    def busy(self) -> float:
        return float((self.finish - self.start).sum())


@dataclass(frozen=True, eq=False)
class Step(ABC):
    plan: Plan
    cluster: Cluster
    graph_name: str
    seconds: float
    names: Sequence[str]  # of one micro-batch's ops
    modules: Sequence[str]
    devices: dict[int, Track]  # without those that only repeat another's work
    links: list[Track]
    reductions: list[Track]
    caveats: list[str]

    @abstractmethod
    def memory(self, device: int) -> tuple[Floats, Floats]:
        """The times at which the device's memory changes, and the bytes that it holds from each on."""

    def tracks(self, most_links: int | None = None) -> list[Track]:
        """The tracks to draw: the devices, then the busiest links, then the all-reduces."""
        busiest = np.argsort([-link.busy for link in self.links], kind="stable")[:most_links]
        return [*self.devices.values(), *(self.links[row] for row in sorted(busiest)), *self.reductions]

    def fullest(self, count: int) -> list[int]:
        """The devices that come nearest to their memory, in their own order."""
        shares = np.array(self.plan.peak_memory) / self.cluster.memory
        return sorted(sorted(self.devices, key=lambda device: -shares[device])[:count])


def device_label(cluster: Cluster, device: int) -> str:
    kind = cluster.devices[device].kind
    return f"device {device}" + f" ({escape_controls(kind)})" * (kind != "generic")

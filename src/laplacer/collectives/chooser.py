"""The fastest algorithm, radix and segment size for one message."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from laplacer.collectives.costing import Fabric
from laplacer.collectives.schedules import ALGORITHMS, Algorithm, amount
from laplacer.collectives.trees import whole_number
from laplacer.errors import LaplacerError
from laplacer.problem import Cluster
from laplacer.problem.arrays import Ints

RADICES = (2, 3, 4, 8, 16, 32)
SEGMENT_COUNTS = (1, 2, 4, 8, 16, 32, 64)
SMALLEST_SEGMENT = 1024  # bytes
_MOST_SEGMENTED_MESSAGES = 2**17  # keeps a choice quick; only rings over hundreds of ranks reach it


class Choice(NamedTuple):
    algorithm: Algorithm
    seconds: float


def choose(
    collective: str,
    nbytes: float,
    cluster: Cluster,
    *,
    among: Sequence[str] = ALGORITHMS,
    radices: Sequence[int] = RADICES,
    devices: Sequence[int] | None = None,
    root: int = 0,
    overhead: float | None = None,
    arithmetic: float | None = None,
) -> Choice:
    """The algorithm with the lowest `cost`, whose arguments these are. A tie goes to the simpler one.

    Each algorithm is tried with more and more segments, until two tries in a row have not helped. Where the
    ring is NCCL's own, nothing can beat it.
    """
    fabric = Fabric(cluster, overhead, arithmetic)
    ranks = fabric.checked(devices)
    nbytes, size, best = amount("nbytes", nbytes), len(ranks), None
    radices = [
        whole_number("radix", radix, 2) for radix in (radices if isinstance(radices, Iterable) else [radices])
    ]
    shapes = list(_shapes([among] if isinstance(among, str) else among, radices, cluster.host_of[ranks]))
    if fabric.uses_nccl and collective == "all_reduce" and (ring := Algorithm("ring")) in shapes:
        return Choice(ring, fabric.seconds(collective, nbytes, ranks, ring, root))
    for shape in shapes:
        if best and shape.name == "ring" and _ring_lower_bound(fabric, ranks) >= best.seconds:
            continue
        chunks, times = size if shape.name == "ring" else 1, list[float]()
        for count in SEGMENT_COUNTS:
            segment = math.ceil(nbytes / chunks / count)
            too_fine = segment < SMALLEST_SEGMENT or 2 * size * chunks * count > _MOST_SEGMENTED_MESSAGES
            if times and (too_fine or min(times) in times[:-2]):
                break
            algorithm = replace(shape, segment_bytes=segment) if times else shape
            times.append(fabric.seconds(collective, nbytes, ranks, algorithm, root))
            if best is None or times[-1] < best.seconds * (1 - 1e-9):
                best = Choice(algorithm, times[-1])
    if best is None:
        raise LaplacerError(f"among = {among!r} and radices = {radices!r}. Name one or more of each.")
    return best


def _shapes(names: Sequence[str], radices: Sequence[int], hosts: Ints) -> Iterator[Algorithm]:
    """Unsegmented algorithms, without those that only repeat the tree of another."""
    ranks_per_host = np.unique(hosts, return_counts=True)[1]
    for name in names:
        if name in ("knomial", "hierarchical"):
            if name == "hierarchical" and len(ranks_per_host) in (1, len(hosts)) and "knomial" in names:
                continue
            widest = len(hosts) if name == "knomial" else max(len(ranks_per_host), int(ranks_per_host.max()))
            distinct = {min(radix, max(widest, 2)) for radix in radices}
            repeats = {2} if name == "knomial" and "binomial" in names else set()
            yield from (Algorithm(name, radix) for radix in sorted(distinct - repeats))
        else:
            yield Algorithm(name)


def _ring_lower_bound(fabric: Fabric, devices: Ints) -> float:
    """No ring is quicker than this, since some chunk must pass through all the other ranks in turn."""
    between = fabric.cluster.latency[np.ix_(devices, devices)][~np.eye(len(devices), dtype=bool)]
    hop = between.min() + 2 * fabric.overhead[devices].min() if between.size else 0.0
    return float((len(devices) - 1) * hop)

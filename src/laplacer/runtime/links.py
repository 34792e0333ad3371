"""Measuring what a copy between two devices costs on this machine."""

import torch

from laplacer.errors import LaplacerError
from laplacer.runtime.devices import DeviceLike
from laplacer.runtime.generated import Code
from laplacer.runtime.schedule import Copy, Transfer
from laplacer.runtime.stopwatch import Start, Stopwatch
from laplacer.sources.tracing.program import TensorLayout, Value

_SMALL_BYTES, _LARGE_BYTES = 4, 2**24


def measure_link(source: DeviceLike, target: DeviceLike, *, repeats: int = 5) -> dict[str, float]:
    """`latency` and `bandwidth`, for a `Cluster`: a tensor goes there and back as a plan would send it."""
    watch = Stopwatch([source, target], repeats)
    if (home := watch.devices[0]) == watch.devices[1]:
        raise LaplacerError(f"nothing is copied from {home} to itself. Name two, like cpu:0 and cpu:1.")

    def seconds_per_hop(size: int, hops: int) -> float:
        value = Value(TensorLayout((size,), (1,), torch.uint8))
        start: Start = [[{value: torch.zeros(size, dtype=torch.uint8, device=home)}], [{}]]
        copies = [Copy(value, 0, hop % 2, 1 - hop % 2, hop) for hop in range(hops)]
        legs = [(Transfer(c.source, "send", c, True), Transfer(c.target, "receive", c)) for c in copies]
        bounce = Code([transfer for leg in legs for transfer in leg], watch.devices)
        watch.seconds(bounce, start)
        return watch.median_seconds(bounce, start) / hops

    latency, large = seconds_per_hop(_SMALL_BYTES, 100), seconds_per_hop(_LARGE_BYTES, 4)
    return {"latency": latency, "bandwidth": _LARGE_BYTES / max(large - latency, large / 2)}

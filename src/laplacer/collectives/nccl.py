"""What NCCL takes for a collective, in closed form. `nccl.yaml` has the coefficients, fitted to measurements.

    seconds = latency + wire + 1 / (1 / (slowness * wire) + 1 / fill)

`wire` is the time that the busiest link needs for its bytes, at the share of its rate that NCCL reaches. The
last term is the ramp. Small messages use protocols of low latency, which waste bandwidth (`slowness`).
Large ones use the full rate, but first have to `fill` a pipeline. Latency and fill grow with the hops.
"""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from laplacer.collectives.wires import Wires
from laplacer.problem.hardware import NVLINK_LATENCY, PCIE_LATENCY
from laplacer.problem.yaml_files import read_yaml

COEFFICIENTS_FILE = Path(__file__).with_name("nccl.yaml")
RING_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")
_USUAL_LATENCY = {"nvlink": NVLINK_LATENCY, "pcie": PCIE_LATENCY}  # that of the measured machines' links

Coefficients = Mapping[str, Mapping[str, float]]


class Estimate(NamedTuple):
    seconds: float
    local_seconds: float  # for which the links inside hosts are busy
    network_seconds: float


@cache
def fitted_coefficients() -> Coefficients:
    content = read_yaml(COEFFICIENTS_FILE)
    return {part: {key: float(value) for key, value in own.items()} for part, own in content.items()}


def estimate(collective: str, nbytes: float, wires: Wires, fit: Coefficients | None = None) -> Estimate:
    """`nbytes` is the whole buffer: an all-gather's output, and a reduce-scatter's input."""
    if wires.ranks == 1 or nbytes == 0:
        return Estimate(0.0, 0.0, 0.0)
    fit, ranks, hosts = fit or fitted_coefficients(), wires.ranks, wires.hosts
    passes = 2 if collective == "all_reduce" else 1
    sent = nbytes * passes * (ranks - 1) / ranks  # by each rank of a ring
    local = _local_seconds(passes, nbytes, ranks, wires, fit, may_use_switch=hosts == 1)
    local_hops = ranks - hosts
    ring = _timed(wires, fit, passes, local_hops, hosts - 1, local, sent)
    if passes == 1 or hosts == 1:
        return ring
    # A tree reduces inside each host first. A host with a parent and children sends the buffer twice.
    own = wires.most_on_a_host
    local = _local_seconds(passes, nbytes, own, wires, fit, may_use_switch=True)
    tree = _timed(wires, fit, passes, own - 1, math.ceil(math.log2(hosts)), local, nbytes * min(hosts - 1, 2))
    return min(ring, tree)


def _medium(wires: Wires, fit: Coefficients) -> dict[str, float]:
    """The coefficients of the links inside a host. A measured architecture has some of its own."""
    own = fit.get(wires.architecture, {}) if wires.local.medium == "nvlink" else {}
    return {"delay": 1.0, **fit[wires.local.medium], **own}


def _local_seconds(
    passes: int, nbytes: float, ranks: int, wires: Wires, fit: Coefficients, may_use_switch: bool
) -> float:
    medium, once = _medium(wires, fit), nbytes / wires.local.rate
    share = medium["crowded_share" if wires.local.pcie_hops > 2 else "share"]
    # A rank's own chunk is not sent, but it is copied, which matters among few ranks.
    ring = once * (passes * (ranks - 1) + medium["own_chunk"]) / ranks / share
    if passes == 2 and may_use_switch and wires.local.switch_adds:  # then each rank sends the buffer once
        return min(ring, once * (1 + 1 / ranks) / medium["switch_share"])
    return ring


def _timed(
    wires: Wires,
    fit: Coefficients,
    passes: int,
    local_hops: int,
    network_hops: int,
    local: float,
    sent: float,
) -> Estimate:
    """Add latency and ramp to the wire time. Hops are per pass, and `sent` is the bytes that leave a host."""
    medium, network = _medium(wires, fit), fit["network"]
    remote = sent / wires.network_rate / network["share"]
    hop = medium["delay"] * medium["hop"] + max(wires.local.latency - _USUAL_LATENCY[wires.local.medium], 0)
    latency = medium["delay"] * medium["start"]
    latency += passes * (local_hops * hop + network_hops * wires.network_latency)
    fill = medium["delay"] * (medium["fill"] + passes * local_hops * medium["fill_per_hop"])
    if wires.hosts > 1:  # chunks are larger then, and pass the ranks of a host one after another
        fill += passes * (wires.most_on_a_host - 1 + math.log2(wires.hosts)) * network["fill_per_hop"]
    wire, slowness = max(local, remote), (network if wires.hosts > 1 else medium)["slowness"]
    ramp = slowness * wire * fill / (slowness * wire + fill)
    return Estimate(latency + wire + ramp, local, remote)

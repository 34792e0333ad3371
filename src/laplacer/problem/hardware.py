"""Datasheet figures for known devices, and the preset clusters made of them."""

import os
import re
from typing import Any, NamedTuple

MAX_DEVICES = 1024
GENERIC = "generic"  # the kind of a device that states none
LAUNCH_OVERHEAD = 5e-6  # an assumed cost of one CUDA kernel launch; no datasheet gives it


def fold_kind(kind: str) -> str:
    """What two spellings of one device kind have in common: `RTX 4090` and `rtx4090`."""
    return re.sub(r"[\s_-]", "", kind).casefold()


def usable_cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _gpu(gib: float, tflops: float, half_tflops: float, gigabytes_per_second: float) -> dict[str, float]:
    return {
        "memory": gib * 2**30,
        "flops": tflops * 1e12,
        "half_flops": half_tflops * 1e12,
        "memory_bandwidth": gigabytes_per_second * 1e9,
        "launch_overhead": LAUNCH_OVERHEAD,
    }


# Peak FP32, and dense FP16 on tensor cores with FP32 accumulation. A bare name is the SXM part.
KINDS = {
    "V100": _gpu(16, 15.7, 125, 900),
    "V100-PCIe": _gpu(16, 14, 112, 900),
    "A100": _gpu(40, 19.5, 312, 1555),
    "A100-PCIe": _gpu(40, 19.5, 312, 1555),
    "A100-80GB": _gpu(80, 19.5, 312, 2039),
    "H100": _gpu(80, 67, 989, 3350),
    "H100-PCIe": _gpu(80, 51, 756, 2000),
    "T4": _gpu(16, 8.1, 65, 320),
    "RTX3090": _gpu(24, 35.6, 71, 936),
    "RTX4090": _gpu(24, 82.6, 165, 1008),
}
A100_80GB_PCIE_MEMORY_BANDWIDTH = 1935e9  # the one figure in which that card differs from A100-80GB


class Ports(NamedTuple):
    pcie_generation: int
    nvlinks: int


# By family: the kinds that differ only in their memory and in how they are plugged in.
PORTS = {
    "V100": Ports(3, 6),
    "T4": Ports(3, 0),
    "A100": Ports(4, 12),
    "RTX3090": Ports(4, 4),
    "RTX4090": Ports(4, 0),
    "H100": Ports(5, 18),
}

# A device of no stated kind computes at these rates, with no launch overhead.
GENERIC_RATES = {rate: KINDS["V100"][rate] for rate in ("flops", "half_flops", "memory_bandwidth")}

# NCCL's planning figures, which are what copies reach rather than the signalling rates.
PCIE_BANDWIDTH = {3: 12e9, 4: 24e9, 5: 48e9}
NVLINK_BANDWIDTH = {"V100": 20e9, "A100": 20e9, "H100": 20.6e9, "RTX3090": 12e9}  # of one link
NETWORK_BANDWIDTH = 12e9  # 100 Gbit/s
NVLINK_LATENCY, PCIE_LATENCY, NETWORK_LATENCY = 8e-6, 10e-6, 20e-6


def _nvlink(kind: str, links: int) -> dict[str, float]:
    return {"bandwidth": links * NVLINK_BANDWIDTH[kind], "latency": NVLINK_LATENCY}


def pcie_machine(kinds: list[str], generation: int) -> dict[str, Any]:
    """Two devices under each switch. All that leaves a switch shares its uplink."""
    pcie = {"bandwidth": PCIE_BANDWIDTH[generation], "latency": PCIE_LATENCY}
    everyone = range(len(kinds))
    uplinks = [
        {
            "from": list(everyone[first : first + 2]),
            "to": [d for d in everyone if d // 2 != first // 2],
            **pcie,
        }
        | {"shared": True, "both_ways": False}
        for first in everyone[::2]
    ]
    return {"devices": [{"kind": kind} for kind in kinds], "link": pcie, "links": uplinks * (len(kinds) > 2)}


def _switched_machines(kind: str, count: int, links: int, hosts: int = 1) -> dict[str, Any]:
    """NVSwitch: any pair talks at full rate, but a device's sends share its own links."""
    ports = [
        {"from": [d], "to": [o for o in range(d - d % count, d - d % count + count) if o != d]}
        | {"shared": True, "both_ways": False, **_nvlink(kind, links)}
        for d in range(count * hosts)
    ]
    devices = [{"count": count, "kind": kind, "host": f"host{host}"} for host in range(hosts)]
    network = {"bandwidth": NETWORK_BANDWIDTH, "latency": NETWORK_LATENCY}
    return {"devices": devices, "links": ports} | ({"network": network} if hosts > 1 else {})


def _meshed_machine(kind: str, links_per_pair: int) -> dict[str, Any]:
    """Four devices, each pair joined by NVLinks of its own."""
    return {"devices": [{"count": 4, "kind": kind}], "link": _nvlink(kind, links_per_pair)}


PRESETS: dict[str, dict[str, Any]] = {
    **{
        f"{count}x{kind}-pcie": pcie_machine([f"{kind}-PCIe"] * count, generation)
        for kind, generation in (("V100", 3), ("A100", 4), ("H100", 5))
        for count in (2, 4, 8)
    },
    "4xV100-nvlink": _meshed_machine("V100", 2),
    "4xA100-nvlink": _meshed_machine("A100", 4),
    "4xH100-nvlink": _meshed_machine("H100", 6),
    "8xA100-nvlink": _switched_machines("A100", 8, 12),
    "8xH100-nvlink": _switched_machines("H100", 8, 18),
    "mixed-pcie": pcie_machine(["A100-PCIe"] * 2 + ["V100-PCIe"] * 2, 3),
    "two-host": _switched_machines("A100", 4, 12, hosts=2),
}

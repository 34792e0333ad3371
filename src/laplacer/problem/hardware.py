"""The figures of known GPUs, read from `gpus.yaml`, and those of the links between them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from laplacer.problem.yaml_files import read_yaml

MAX_DEVICES = 1024
GENERIC = "generic"  # the kind of a device that states none
LAUNCH_OVERHEAD = 5e-6  # an assumed cost of one CUDA kernel launch; no datasheet gives it

# NCCL's planning figures for 16 lanes, which are what copies reach rather than the signalling rates.
PCIE_BANDWIDTH = {3: 12e9, 4: 24e9, 5: 48e9}
PCIE_SIGNALLING = {3: 16e9, 4: 32e9, 5: 64e9}
PCIE_LANES = 16
NETWORK_BANDWIDTH = 12e9  # what a copy reaches over 100 Gbit/s
CARD_HOST_NETWORK = 100e9 / 8  # assumed for a host of PCIe cards
NVLINK_LATENCY, PCIE_LATENCY, NETWORK_LATENCY = 8e-6, 10e-6, 20e-6

# What a plan cannot use of a GPU's memory. docs/clusters.md gives the evidence.
_CONTEXT_MEBIBYTES, _FRAGMENTED_SHARE = 768, 0.05

PRESETS = (
    *(f"{count}x{family}-pcie" for family in ("V100", "A100", "H100") for count in (2, 4, 8)),
    *("4xV100-nvlink", "4xA100-nvlink", "4xH100-nvlink", "8xA100-nvlink", "8xH100-nvlink"),
    *("mixed-pcie", "two-host"),
)

BEFORE_AMPERE = ("Pascal", "Volta", "Turing")  # these have neither bfloat16 units nor flash attention

# The units that run a dtype on a GPU that has none made for it.
_FALLBACK = {"tf32": "float32", "float16": "float32", "bfloat16": "float32", "float8": "float16"}


@dataclass(frozen=True, eq=False)
class Datasheet:
    """One kind of GPU, in bytes and seconds. The head of `gpus.yaml` explains the figures."""

    kind: str
    family: str  # the kinds that differ only in their memory and in how they are plugged in
    edition: str
    architecture: str
    peak_flops: Mapping[str, float]  # for float64, float32, tf32, float16, bfloat16 and float8
    memory: float
    sold_as: tuple[int, ...]
    memory_bandwidth: float
    memory_bandwidth_as_card: float
    sms: int
    l2_bytes: float
    watts: float
    pcie_generation: int
    nvlinks: int
    nvlink_bandwidth: float  # of one link
    nvlink_wiring: str  # empty without NVLink
    network_bandwidth: float  # of one host

    @property
    def is_card(self) -> bool:
        """Whether it goes into a PCIe slot, rather than on a board with NVLink."""
        return self.nvlink_wiring in ("", "bridge")

    def device_keys(self) -> dict[str, float]:
        """Its figures under the keys of a cluster file."""
        return {
            "memory": self.memory,
            "flops": self.peak_flops["float32"],
            "half_flops": self.peak_flops["float16"],
            "memory_bandwidth": self.memory_bandwidth,
            "launch_overhead": LAUNCH_OVERHEAD,
        }


def _datasheet(kind: str, entry: Mapping[str, Any]) -> Datasheet:
    peaks = {dtype: tflops * 1e12 for dtype, tflops in entry["tflops"].items()}
    for dtype, fallback in _FALLBACK.items():
        peaks.setdefault(dtype, peaks[fallback])
    nvlinks, link_rate, wiring = entry.get("nvlink", (0, 0, ""))
    return Datasheet(
        kind=kind,
        family=entry.get("family", kind),
        edition=entry.get("edition", ""),
        architecture=entry["architecture"],
        peak_flops=peaks,
        memory=entry["memory"] * 2.0**20,
        sold_as=tuple(entry["sold_as"]),
        memory_bandwidth=entry["bandwidth"] * 1e9,
        memory_bandwidth_as_card=entry.get("bandwidth_as_card", entry["bandwidth"]) * 1e9,
        sms=entry["sms"],
        l2_bytes=entry["l2"] * 2.0**20,
        watts=entry["watts"],
        pcie_generation=entry["pcie"],
        nvlinks=nvlinks,
        nvlink_bandwidth=link_rate * 1e9,
        nvlink_wiring=wiring,
        network_bandwidth=entry["network"] * 1e9 / 8 if "network" in entry else CARD_HOST_NETWORK,
    )


GPUS_FILE = Path(__file__).with_name("gpus.yaml")
KINDS = {kind: _datasheet(kind, entry) for kind, entry in read_yaml(GPUS_FILE).items()}
# Each family's first kind, which has the most NVLinks.
FAMILIES = {sheet.family: sheet for sheet in reversed(KINDS.values())}

# A device of no stated kind computes at these rates, with no launch overhead.
GENERIC_RATES = {key: KINDS["V100"].device_keys()[key] for key in ("flops", "half_flops", "memory_bandwidth")}


def usual_reserve(memory: float) -> float:
    """Bytes for the CUDA context, libraries' workspaces and fragmentation, on a GPU with this much memory."""
    return min(round(_CONTEXT_MEBIBYTES + _FRAGMENTED_SHARE * memory / 2**20) * 2.0**20, memory / 2)


def fold_kind(kind: str) -> str:
    """What two spellings of one device kind have in common: `RTX 4090` and `rtx4090`."""
    return re.sub(r"[\s_-]", "", kind).casefold()


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

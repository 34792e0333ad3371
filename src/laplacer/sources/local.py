"""`cluster=local`: this machine's NVIDIA GPUs, or else its CPU cores. Torch is not imported."""

import math
import os
import shutil
import subprocess
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster
from laplacer.problem.cluster import MAX_DEVICES
from laplacer.problem.files import located
from laplacer.problem.hardware import FAMILIES, PCIE_BANDWIDTH, PCIE_LANES, usable_cores, usual_reserve
from laplacer.problem.kinds import named_size, nearest_family, read_gpu_name
from laplacer.problem.units import format_bytes
from laplacer.sources.gpu_names import device_entry
from laplacer.sources.nvidia_smi import parse_topology, routes

# Nominal, so that the cluster is the same on every run. Times from `laplacer profile` replace the rates.
_CORE = {"kind": "cpu", "flops": 50e9, "memory_bandwidth": 10e9, "launch_overhead": 5e-6}
_BETWEEN_CORES = {"bandwidth": 10e9, "latency": 50e-6}
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
_QUERY = ("--query-gpu=uuid,memory.total,pcie.link.gen.max,name", "--format=csv,noheader,nounits")
# The widest link that a GPU could have says nothing of its slot.
_LANES_QUERY = ("--query-gpu=pcie.link.width.current", _QUERY[1])
_REMEDY = "Describe the machine in a cluster file, or set CUDA_VISIBLE_DEVICES= to plan for its CPU cores."


class _Gpu(NamedTuple):
    uuid: str
    mebibytes: str
    generation: str
    name: str


def local_cluster(gpu: str | None = None) -> Cluster:
    """This machine as a cluster. `gpu` names the kind to take rates from, in place of the driver's name."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with located("cluster local"):
        if visible not in ("", "-1") and shutil.which("nvidia-smi"):
            return _gpus(visible, gpu)
        if gpu:
            raise LaplacerError(
                f"gpu = {gpu!r}, but no NVIDIA GPU is visible. Leave it out, or use a preset."
            )
    return _cores()


def _nvidia_smi(*arguments: str) -> str:
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaplacerError(f"nvidia-smi did not run: {error}. {_REMEDY}") from None
    if done.returncode or not done.stdout.strip():
        raise LaplacerError(
            f"nvidia-smi {arguments[0]} failed: {(done.stdout + done.stderr).strip()} {_REMEDY}"
        )
    return done.stdout


def _gpus(visible: str | None, kind: str | None) -> Cluster:
    rows = [line.split(", ", 3) for line in _nvidia_smi(*_QUERY).strip().splitlines()]
    if odd := [row for row in rows if len(row) != 4 or not row[1].isdigit()]:
        raise LaplacerError(f"nvidia-smi gives no memory size in {', '.join(odd[0])!r}. {_REMEDY}")
    present = [_Gpu(*row) for row in rows]
    numbers = (
        [_find(name.strip(), present) for name in visible.split(",")] if visible else range(len(present))
    )
    numbers = list(dict.fromkeys(numbers))
    gpus = [present[number] for number in numbers]
    devices = [_device(kind, gpu) for gpu in gpus]
    if len(gpus) == 1:
        return Cluster(devices, name="local")
    topology = parse_topology(_nvidia_smi("topo", "-m")).among(numbers)
    generation = min(int(gpu.generation) if gpu.generation.isdigit() else 0 for gpu in gpus)
    generation = min(PCIE_BANDWIDTH, key=lambda known: abs(known - generation))
    links = routes(topology, [gpu.name for gpu in gpus], generation, _lanes(numbers))
    return Cluster(devices, links=links, name="local")


def _lanes(numbers: Sequence[int]) -> list[int]:
    """The width of these GPUs' PCIe links. Some virtual machines do not tell it."""
    lines = enumerate(_nvidia_smi(*_LANES_QUERY).strip().splitlines())
    told = {number: int(line) for number, line in lines if line.strip().isdigit()}
    return [min(told.get(number) or PCIE_LANES, PCIE_LANES) for number in numbers]


def _find(name: str, present: list[_Gpu]) -> int:
    for number, gpu in enumerate(present):
        if name == str(number) or (name.startswith("GPU-") and gpu.uuid.startswith(name)):
            return number
    raise LaplacerError(f"CUDA_VISIBLE_DEVICES names {name!r}, which is no whole GPU here. {_REMEDY}")


def _device(kind: str | None, gpu: _Gpu) -> dict[str, Any]:
    memory = int(gpu.mebibytes) * 2**20
    if kind or read_gpu_name(gpu.name):
        entry = device_entry(kind or gpu.name)
    else:
        assumed = nearest_family(gpu.name) or "V100"
        warnings.warn(
            f"The speed of a {gpu.name} is not known, so a {assumed}'s is assumed. Name a nearer kind with "
            "gpu=, or measure the ops with `laplacer profile`.",
            stacklevel=2,
        )
        entry = FAMILIES[assumed].device_keys() | {"kind": gpu.name}
    if kind and not math.isclose(named_size(kind) or memory, memory, rel_tol=0.1):
        warnings.warn(
            f"The size in gpu = {kind!r} is not used: the driver reports {format_bytes(memory)}. "
            "Leave the size out, or set `memory` in a cluster file.",
            stacklevel=2,
        )
    return entry | {"memory": memory, "reserve": usual_reserve(memory)}


def _cores() -> Cluster:
    """One device per core that this process may use, with equal shares of the memory."""
    cores = min(usable_cores(), MAX_DEVICES)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # outside a container the file is absent, or says "max"
        memory = min(memory, int(_CGROUP_LIMIT.read_text()))
    return Cluster([{"count": cores, "memory": memory // cores, **_CORE}], _BETWEEN_CORES, name="local")

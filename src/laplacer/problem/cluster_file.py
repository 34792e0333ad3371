"""A cluster from a preset's name, or from a file's content."""

import re
from pathlib import Path
from typing import Any

from laplacer.errors import LaplacerError, suggest
from laplacer.problem.cluster import FORMAT, VERSION, Cluster
from laplacer.problem.files import PathLike, as_path, check_version, located
from laplacer.problem.hardware import KINDS, PORTS, PRESETS, pcie_machine
from laplacer.problem.kinds import is_other_gpu, nearest_family, read_gpu_name, without_brand

_MOST_IN_ONE_MACHINE = 8
_MACHINE = re.compile(r"(\d{1,9})\s*[x×]\s*(.{1,200}?)(?:[\s_-]+(pcie|nvlink))?", re.IGNORECASE)
_OWN_CLUSTER = "Write a cluster file, or paste `nvidia-smi topo -m` into one."


def preset_unless_file(source: PathLike) -> Cluster | None:
    """`None` if `source` is meant as a file's name."""
    typed = str(source).strip()
    for name, preset in PRESETS.items():
        if typed.casefold() == name.casefold():
            return Cluster(**preset, name=name)
    if (path := as_path(source)).suffix or path.exists():
        return None
    name, presets = path.name, list(PRESETS)
    if machine := _MACHINE.fullmatch(typed):
        count, gpu_name, wiring = int(machine[1]), machine[2], (machine[3] or "").casefold()
        with located(f"cluster {typed!r}"):
            if content := _machine(count, gpu_name, wiring):
                return Cluster(**content, name=typed)
        if family := nearest_family(gpu_name):
            presets = [one for one in PRESETS if family in one] or [f"{count}x{family}-pcie"]
            name = f"{count}x{without_brand(gpu_name)}-{wiring}"
    raise LaplacerError(f"cluster {str(source)!r} is no preset and no file. {suggest(name, presets)}")


def _machine(count: int, gpu_name: str, wiring: str) -> dict[str, Any] | None:
    """`count` equal GPUs, wired as the presets are. `None` if their name seems mistyped."""
    # `-pcie` names the card too, unless the name says that it is the SXM part.
    gpu = (read_gpu_name(f"{gpu_name} PCIe") if wiring == "pcie" else None) or read_gpu_name(gpu_name)
    if gpu is None:
        if is_other_gpu(gpu_name):
            raise LaplacerError(
                f"the GPU {gpu_name!r} is not known, only {', '.join(KINDS)}. "
                "Write a cluster file with its `memory`, `flops` and `memory_bandwidth`."
            )
        return None
    if not 1 <= count <= _MOST_IN_ONE_MACHINE:
        raise LaplacerError(f"a preset is one machine of 1 to {_MOST_IN_ONE_MACHINE} GPUs. {_OWN_CLUSTER}")
    ports = PORTS[gpu.family]
    is_card = gpu.is_pcie or f"{gpu.family}-PCIe" not in KINDS
    if count == 1 or wiring == "pcie" or (is_card and not wiring):
        content = pcie_machine([gpu.kind] * count, ports.pcie_generation)
    elif not is_card and (name := f"{count}x{gpu.family}-nvlink") in PRESETS:
        content = PRESETS[name]
    else:
        raise LaplacerError(
            f"it is not known how NVLink joins {count} of {gpu_name}. {_OWN_CLUSTER} "
            f"For PCIe alone, use {count}x{gpu_name}-pcie."
        )
    return content | {"devices": [entry | {"kind": gpu.kind} | gpu.figures for entry in content["devices"]]}


def cluster_from_dict(data: Any, path: Path) -> Cluster:
    """The cluster in a file's parsed content, which may leave out its format and version."""
    if not isinstance(data, dict):
        raise LaplacerError("expected `key: value` entries, such as `devices: [{count: 4, kind: A100}]`.")
    content = check_version({"format": FORMAT, "version": 1} | data, FORMAT, VERSION)
    return Cluster._from_source(content, path.stem, str(path))

"""A cluster from a preset's name, or from a file's content."""

import re
from pathlib import Path
from typing import Any

from laplacer.errors import LaplacerError, suggest
from laplacer.problem.cluster import FORMAT, VERSION, Cluster
from laplacer.problem.files import PathLike, as_path, check_version, located
from laplacer.problem.hardware import KINDS, MAX_DEVICES, PRESETS, fold_kind
from laplacer.problem.kinds import is_other_gpu, nearest_family, read_gpu_name, without_brand
from laplacer.problem.machines import Content, equal_gpus, mixed_pcie, two_hosts

_EQUAL_GPUS = re.compile(r"(\d{1,9})\s*[x×]\s*(.{1,200}?)(?:[\s_-]+(pcie|nvlink))?", re.IGNORECASE)
_FOLDED_KINDS_OF_VERSION_1 = (
    *("v100", "v100pcie", "a100", "a100pcie", "a10080gb"),
    *("h100", "h100pcie", "t4", "rtx3090", "rtx4090"),
)


def preset_unless_file(source: PathLike, network: float | None = None) -> Cluster | None:
    """The preset that `source` names, or `None` if it is meant as a file's name.

    `network` is one host's bytes per second.
    """
    typed = str(source).strip()
    listed = next((name for name in PRESETS if typed.casefold() == name.casefold()), None)
    if listed in ("mixed-pcie", "two-host"):
        return Cluster(**(mixed_pcie() if listed == "mixed-pcie" else two_hosts(network)), name=listed)
    if not listed and ((path := as_path(source)).suffix or path.exists()):
        return None
    name, presets = as_path(source).name, list(PRESETS)
    if parts := _EQUAL_GPUS.fullmatch(typed):
        count, gpu_name, wiring = int(parts[1]), parts[2], (parts[3] or "").casefold()
        with located(f"cluster {typed!r}"):
            if content := _named_gpus(count, gpu_name, wiring, network):
                return Cluster(**content, name=listed or typed)
        if family := nearest_family(gpu_name):
            presets = [one for one in PRESETS if f"x{family}-" in one] or [f"{count}x{family}-pcie"]
            name = f"{count}x{without_brand(gpu_name)}-{wiring}"
    raise LaplacerError(f"cluster {str(source)!r} is no preset and no file. {suggest(name, presets)}")


def _named_gpus(count: int, gpu_name: str, wiring: str, network: float | None) -> Content | None:
    """The content of a cluster file for so many GPUs, or `None` if their name seems mistyped."""
    # `-pcie` names the card too, unless the name says that it is the SXM part.
    gpu = (read_gpu_name(f"{gpu_name} PCIe") if wiring == "pcie" else None) or read_gpu_name(gpu_name)
    if gpu is None:
        if is_other_gpu(gpu_name):
            raise LaplacerError(
                f"the GPU {gpu_name!r} is not known, only {', '.join(KINDS)}. "
                "Write a cluster file with its `memory`, `flops` and `memory_bandwidth`."
            )
        return None
    if not 1 <= count <= MAX_DEVICES:
        raise LaplacerError(f"{count:,} GPUs are past the limits. Give 1 to {MAX_DEVICES:,}.")
    is_card = gpu.is_pcie or KINDS[gpu.kind].is_card
    return equal_gpus(gpu, count, count > 1 and (wiring == "nvlink" or not (wiring or is_card)), network)


def cluster_from_dict(data: Any, path: Path) -> Cluster:
    """The cluster in a file's parsed content, which may leave out its format and version."""
    if not isinstance(data, dict):
        raise LaplacerError("expected `key: value` entries, such as `devices: [{count: 4, kind: A100}]`.")
    content = check_version({"format": FORMAT, "version": VERSION} | data, FORMAT, VERSION)
    content = from_version_1(content) if data.get("version") == 1 else content
    return Cluster._from_source(content, path.stem, str(path))


def from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """A kind that version 1 did not know was the user's own, and must not gain a datasheet's figures."""

    def migrated(entry: Any) -> Any:
        kind = str(entry.get("kind")) if isinstance(entry, dict) and "memory" in entry else ""
        is_new = read_gpu_name(kind) and fold_kind(kind) not in _FOLDED_KINDS_OF_VERSION_1
        return entry | {"datasheet": False} if is_new else entry

    devices = content.get("devices")
    return content | {"devices": list(map(migrated, devices))} if isinstance(devices, list) else content

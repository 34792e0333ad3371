"""Whether a stored plan belongs to a cluster, although the figures of known GPUs have changed since."""

import warnings
from contextlib import suppress

import numpy as np

from laplacer.errors import LaplacerError
from laplacer.problem.arrays import Floats, floats
from laplacer.problem.cluster import Cluster
from laplacer.problem.cluster_file import preset_unless_file
from laplacer.problem.hardware import fold_kind
from laplacer.problem.plan_data import PlanData
from laplacer.problem.units import format_bytes

_MEMORY_TOLERANCE = 0.07  # a T4 is sold as 16 GB, and shows 15


def check_made_for(plan: PlanData, cluster: Cluster) -> bool:
    """Whether the plan was made for this cluster. Warns if laplacer had other figures for its GPUs then."""
    if plan.num_devices != cluster.num_devices:
        return False
    if plan.cluster_fingerprint in ("", cluster.fingerprint):
        return True
    if plan.device_reserve or not _has_same_gpus(plan, cluster) or not _has_same_name(plan, cluster):
        return False
    remedy = reserve_remedy(cluster, floats(plan.peak_memory))
    warnings.warn(
        f"the plan was made for {cluster.name} when laplacer had other figures for its GPUs, and took no "
        "reserve off their memory. The cluster is used as it is today. "
        + (f"The plan no longer fits. {remedy}" if remedy else "Place the graph again to plan with them."),
        stacklevel=2,
    )
    return True


def reserve_remedy(cluster: Cluster, peaks: Floats) -> str:
    """Advice for peaks that would fit if the devices kept no reserve. Empty for any other peaks."""
    room = cluster.memory + cluster.reserve - peaks
    if (peaks <= cluster.memory).all() or (room < 0).any():
        return ""
    device = int((peaks - cluster.memory).argmax())
    return (
        f"Device {device} keeps a reserve of {format_bytes(cluster.reserve[device])} for the CUDA context "
        f"and fragmentation, and the plan leaves {format_bytes(room[device])} for that. "
        "Place the graph again, or lower `reserve` in a cluster file."
    )


def _has_same_gpus(plan: PlanData, cluster: Cluster) -> bool:
    kinds = [device.kind for device in cluster.devices]
    if list(map(fold_kind, plan.device_kinds)) != list(map(fold_kind, kinds)) or not plan.device_memory:
        return False
    is_near = np.allclose(cluster.memory + cluster.reserve, plan.device_memory, rtol=_MEMORY_TOLERANCE)
    return is_near and any(device.known_kind for device in cluster.devices)


def _has_same_name(plan: PlanData, cluster: Cluster) -> bool:
    """`8xH100` is another name of `8xH100-nvlink`."""
    if plan.cluster_name == cluster.name:
        return True
    with suppress(LaplacerError):
        preset = preset_unless_file(plan.cluster_name)
        return preset is not None and preset.fingerprint == cluster.fingerprint
    return False

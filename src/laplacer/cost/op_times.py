"""How long each op takes on each device: measured, or from the roofline."""

from dataclasses import replace

import numpy as np

from laplacer.errors import LaplacerError, suggest
from laplacer.problem import Cluster, Device, Graph
from laplacer.problem.arrays import Floats, Ints, floats, ints
from laplacer.problem.hardware import KINDS, fold_kind


def op_times(graph: Graph, cluster: Cluster) -> tuple[Floats, Ints]:
    """`(seconds, column_of)`: op `i` takes `seconds[i, column_of[d]]` on device `d`.

    Devices that compute alike share a column, so a thousand equal devices cost one.
    """
    alike = [replace(device, memory=0, host="") for device in cluster.devices]
    columns = {device: column for column, device in enumerate(dict.fromkeys(alike))}
    seconds = np.column_stack([_times_on(graph, device) for device in columns])
    return floats(seconds), ints([columns[device] for device in alike])


def _times_on(graph: Graph, device: Device) -> Floats:
    seconds = graph.seconds
    for kind, measured in graph.kind_seconds.items():
        if fold_kind(kind) == fold_kind(device.kind):
            seconds = np.where(np.isnan(measured), seconds, measured)
    unmeasured = np.isnan(seconds)
    seconds = seconds / device.speed
    if unmeasured.any():
        seconds = np.where(unmeasured, _roofline(graph, device, unmeasured), seconds)
    overhead = np.minimum(seconds, device.launch_overhead)
    parts = graph.microbatches * graph.replicas
    return seconds if parts == 1 else overhead + (seconds - overhead) / parts


def _roofline(graph: Graph, device: Device, needed: np.ndarray) -> Floats:
    """The slower of computing and moving the bytes, plus one launch. An op that does neither is free."""
    has_work = (graph.flops > 0) | (graph.bytes_moved > 0)
    for measured in graph.kind_seconds.values():
        if (unknown := needed & ~has_work & (measured > 0)).any():
            raise LaplacerError(
                f"op {graph.op_names[unknown.argmax()]!r} was measured on other kinds of device than "
                f"{device.kind!r} and has no FLOPs. {suggest(device.kind, graph.kind_seconds)}"
            )
    if not (needed & has_work).any():
        return np.zeros(graph.num_ops)
    if device.flops is None or device.memory_bandwidth is None:
        raise LaplacerError(
            f"{graph.name} has no measured times for device kind {device.kind!r}. Give that device `flops` "
            f"and `memory_bandwidth`, or name a known kind. {suggest(device.kind, KINDS)}"
        )
    rate = np.where(graph.half, device.half_flops or device.flops, device.flops)
    work = np.maximum(graph.flops / rate, graph.bytes_moved / device.memory_bandwidth) / device.speed
    return floats(work + device.launch_overhead * has_work)

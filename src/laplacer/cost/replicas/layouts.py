"""Dividing a cluster among replicas, and the graph and cluster that one replica sees."""

from dataclasses import asdict
from typing import Any

import numpy as np

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, Ints, ints

# A layout has a row of devices for each replica. A column is a data-parallel group (`dp_group`), whose
# devices hold the same ops.
DeviceGrid = Ints


def topology_order(cluster: Cluster, device_seconds: Floats) -> Ints:
    """From the fastest device, always on to the nearest one: by host, bandwidth, sharing and latency."""
    crowd = np.bincount(cluster.link_of.ravel())[cluster.link_of]
    path, left = [int(device_seconds.argmin())], np.arange(cluster.num_devices)
    while len(left := left[left != path[-1]]):
        here = path[-1]
        away = cluster.host_of[left] != cluster.host_of[here]
        keys = (cluster.latency[here, left], crowd[here, left], -cluster.bandwidth[here, left], away)
        path.append(int(left[np.lexsort((device_seconds[left], *keys))[0]]))
    return ints(path)


def layouts(line: Ints, replicas: int, dp_groups: int) -> list[DeviceGrid]:
    """Neighbours in one row, for cheap activations; and neighbours in one column, for cheap gradients."""
    used = line[: replicas * dp_groups]
    packed, spread = used.reshape(replicas, dp_groups), used.reshape(dp_groups, replicas).T
    return [ints(packed)] if 1 in (replicas, dp_groups) else [ints(packed), ints(spread)]


def dp_group_rules(graph: Graph, layout: DeviceGrid) -> dict[str, Any]:
    """The graph's pins and bars by data-parallel group. A rule on one of its devices holds for them all."""
    dp_group_of = {int(device): dp_group for row in layout for dp_group, device in enumerate(row)}
    for name, device in graph.pinned.items():
        if device not in dp_group_of:
            raise LaplacerError(
                f"op {name!r} is pinned to device {device}, which none of the {len(layout)} replicas has. "
                "Lift the pin, or choose replicas that divide the devices."
            )
    return {
        "pinned": {name: dp_group_of[device] for name, device in graph.pinned.items()},
        "barred": {
            name: tuple(dp_group_of[d] for d in ds if d in dp_group_of) for name, ds in graph.barred.items()
        },
    }


def replica_cluster(cluster: Cluster, layout: DeviceGrid, device_seconds: Floats, memory: Floats) -> Cluster:
    """One device for each data-parallel group, as slow as its slowest.

    Replicas that share a link split its bandwidth.
    """
    slowest = layout[device_seconds[layout].argmax(axis=0), np.arange(layout.shape[1])]
    devices = [
        asdict(cluster.devices[device]) | {"memory": room, "host": cluster.devices[first].host}
        for device, first, room in zip(slowest, layout[0], memory.tolist(), strict=True)
    ]
    pairs = layout[:, :, None], layout[:, None, :]
    link_of = cluster.link_of[pairs]
    users = np.bincount(np.concatenate([np.unique(links) for links in link_of]))
    bandwidth = (cluster.bandwidth[pairs] / users[link_of]).min(axis=0)
    latency, crowd = cluster.latency[pairs].max(axis=0), np.bincount(link_of[0].ravel())
    senders, receivers = np.nonzero(link_of[0] > 0)
    shared = np.where(crowd[link_of[0]] > 1, link_of[0], 0)
    traits = np.array([senders, *(trait[senders, receivers] for trait in (bandwidth, latency, shared))])
    by_route = np.lexsort(traits[::-1])
    traits, receivers = traits[:, by_route], receivers[by_route]
    starts = np.flatnonzero(np.diff(traits, prepend=-1).any(axis=0))
    links = [
        {"from": int(sender), "to": to.tolist(), "bandwidth": rate, "latency": delay}
        | {"shared": str(link) if link else False, "both_ways": False}
        for (sender, rate, delay, link), to in zip(
            traits[:, starts].T.tolist(), np.split(receivers, starts)[1:], strict=True
        )
    ]
    return Cluster(devices, links=links, name=f"each of {len(layout)} replicas on {cluster.name}")

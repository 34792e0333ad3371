"""Dividing a cluster among replicas, and the cluster that one replica sees.

A grid has a row of devices for each replica. A column is a device set, whose devices run the same ops.
"""

from dataclasses import asdict
from typing import Any

import numpy as np

from laplacer.errors import LaplacerError
from laplacer.problem import Cluster, Graph
from laplacer.problem.arrays import Floats, Ints, ints


def topology_order(cluster: Cluster, device_seconds: Floats) -> Ints:
    """The devices in a line that starts at the fastest, and always goes on to the nearest.

    Nearness is by host, then bandwidth, then how many share the link, and then latency.
    """
    crowd = np.bincount(cluster.link_of.ravel())[cluster.link_of]
    path, left = [int(device_seconds.argmin())], np.arange(cluster.num_devices)
    while len(left := left[left != path[-1]]):
        here = path[-1]
        away = cluster.host_of[left] != cluster.host_of[here]
        keys = (cluster.latency[here, left], crowd[here, left], -cluster.bandwidth[here, left], away)
        path.append(int(left[np.lexsort((device_seconds[left], *keys))[0]]))
    return ints(path)


def grids(line: Ints, replicas: int, width: int) -> list[Ints]:
    """The grids to try: neighbours in a row, for cheap activations, or in a column, for cheap gradients."""
    used = line[: replicas * width]
    packed, spread = used.reshape(replicas, width), used.reshape(width, replicas).T
    return [ints(packed)] if 1 in (replicas, width) else [ints(packed), ints(spread)]


def device_set_rules(graph: Graph, grid: Ints) -> dict[str, Any]:
    """The graph's pins and bars by device set. A rule on one of its devices holds for them all."""
    set_of = {int(device): device_set for row in grid for device_set, device in enumerate(row)}
    for name, device in graph.pinned.items():
        if device not in set_of:
            raise LaplacerError(
                f"op {name!r} is pinned to device {device}, which none of the {len(grid)} replicas has. "
                "Lift the pin, or choose replicas that divide the devices."
            )
    return {
        "pinned": {name: set_of[device] for name, device in graph.pinned.items()},
        "barred": {name: tuple(set_of[d] for d in ds if d in set_of) for name, ds in graph.barred.items()},
    }


def device_set_cluster(cluster: Cluster, grid: Ints, device_seconds: Floats, memory: Floats) -> Cluster:
    """One device for each device set, as slow as its slowest.

    Replicas that share a link split its bandwidth.
    """
    slowest = grid[device_seconds[grid].argmax(axis=0), np.arange(grid.shape[1])]
    devices = [
        asdict(cluster.devices[device]) | {"memory": room, "host": cluster.devices[first].host}
        for device, first, room in zip(slowest, grid[0], memory.tolist(), strict=True)
    ]
    pairs = grid[:, :, None], grid[:, None, :]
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
    return Cluster(devices, links=links, name=f"each of {len(grid)} replicas on {cluster.name}")

"""What collectives and sends take on a mesh of devices, where all groups talk at once and share links."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from laplacer.collectives.nccl import estimate
from laplacer.collectives.wires import Wires, link_shares, wires_of
from laplacer.problem import Cluster
from laplacer.problem.arrays import Floats, Ints, floats


class Axis(NamedTuple):
    """The groups of devices along one axis of a mesh."""

    wires: list[list[Wires]]  # by pipeline rank: its groups that differ, each with its share of the links
    links: frozenset[int]

    def seconds(self, collective: str, nbytes: Floats) -> Floats:
        """The collective's time, as (pipeline ranks, sizes). A rank's groups wait for the slowest."""
        sizes, size_of = np.unique(nbytes, return_inverse=True)
        known: dict[int, list[float]] = {}
        for own in self.wires:  # equal ranks have one list
            if id(own) not in known:
                known[id(own)] = [max(estimate(collective, n, each).seconds for each in own) for n in sizes]
        return floats([known[id(own)] for own in self.wires])[:, size_of]


def axis_of(cluster: Cluster, groups: Ints) -> Axis:
    """`groups` is (pipeline ranks, groups of one rank, devices of one group)."""
    if groups.shape[2] == 1:
        return Axis([[wires_of(cluster, (int(groups[0, 0, 0]),))]] * len(groups), frozenset())
    return _axis(cluster, groups.shape, tuple(groups.ravel().tolist()))


@lru_cache(maxsize=64)
def _axis(cluster: Cluster, shape: tuple[int, ...], devices: tuple[int, ...]) -> Axis:
    by_rank = [[wires_of(cluster, tuple(g)) for g in own] for own in np.reshape(devices, shape).tolist()]
    used = np.hstack([links for own in by_rank for each in own for links in _links(each)])
    users, lists = np.bincount(used), dict[frozenset[object], list[Wires]]()

    def with_share(wires: Wires) -> Wires:
        local, network = (users[links].max(initial=1) for links in _links(wires))
        inside = wires.local._replace(rate=wires.local.rate / local)
        return wires._replace(local=inside, network_rate=wires.network_rate / network)

    distinct = [{_figures(each): each for each in map(with_share, own)} for own in by_rank]
    wires = [lists.setdefault(frozenset(own), list(own.values())) for own in distinct]
    return Axis(wires, frozenset(used.tolist()))


def _links(wires: Wires) -> tuple[Ints, Ints]:
    return wires.local.links, wires.network_links


def _figures(wires: Wires) -> object:
    """What decides a group's times: all of `wires` but the numbers of its links."""
    return *wires[:4], *wires.local[:-1], wires.network_rate, wires.network_latency


def send_seconds(cluster: Cluster, senders: Ints, receivers: Ints, nbytes: Floats) -> Floats:
    """Each row of devices sends `nbytes` of that row to the matching receivers, all at once."""
    seconds = np.zeros(len(nbytes))
    for row, pairs in enumerate(zip(senders, receivers, strict=True)):
        rates = link_shares(cluster.link_of[pairs], cluster.bandwidth[pairs])
        seconds[row] = (cluster.latency[pairs] + nbytes[row] / rates).max()
    return seconds

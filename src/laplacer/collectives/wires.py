"""The few figures of a cluster's links that decide how fast a group of devices can run a collective."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from laplacer.problem import Cluster
from laplacer.problem.arrays import Floats, Ints, ints
from laplacer.problem.hardware import KINDS, PCIE_SIGNALLING, Datasheet

_LARGEST_MESH = 16
_SWITCHES_THAT_ADD = ("Hopper", "Blackwell")  # their NVSwitch has NVLink SHARP


class HostLinks(NamedTuple):
    """The links among those ranks of a group that share one host."""

    rate: float  # of each rank, while all of them send
    latency: float
    medium: str  # nvlink or pcie
    pcie_hops: int  # of a ring through them
    switch_adds: bool  # whether their NVSwitch can do the reduction itself
    links: Ints  # the physical links that they use


class Wires(NamedTuple):
    """The links of a group of devices. Its slowest host stands for all of them."""

    ranks: int
    hosts: int
    most_on_a_host: int
    architecture: str  # empty if it is not known, or mixed
    local: HostLinks  # the slowest host's, but `links` lists those of all hosts
    network_rate: float  # at which the ranks of one host can send to another, together
    network_latency: float
    network_links: Ints


@lru_cache(maxsize=4096)
def wires_of(cluster: Cluster, devices: tuple[int, ...]) -> Wires:
    by_host = dict[int, list[int]]()
    for device in sorted(devices):
        by_host.setdefault(int(cluster.host_of[device]), []).append(device)
    host_groups = [ints(members) for members in by_host.values()]
    kinds = {cluster.devices[device].known_kind for device in devices}
    sheets = [KINDS[kind] for kind in kinds if kind] if None not in kinds else []
    architectures = {sheet.architecture for sheet in sheets}
    hosts = [_local(cluster, tuple(members)) for members in by_host.values()]
    slowest = min(hosts, key=lambda host: host.rate)
    local = slowest._replace(
        latency=max(host.latency for host in hosts),
        links=np.unique(np.hstack([host.links for host in hosts])),
    )
    architecture = architectures.pop() if len(architectures) == 1 else ""
    return Wires(
        len(devices),
        len(host_groups),
        max(map(len, host_groups)),
        architecture,
        local,
        *_network(cluster, host_groups),
    )


@lru_cache(maxsize=8192)  # the groups of a large mesh repeat the same few sets of devices on each host
def _local(cluster: Cluster, devices: tuple[int, ...]) -> HostLinks:
    if len(members := ints(devices)) == 1:
        return HostLinks(math.inf, 0.0, "nvlink", 0, False, ints([]))
    kind = cluster.devices[members[0]].known_kind
    sheet, hops = KINDS[kind] if kind else None, (members, np.roll(members, -1))
    if sheet and (mesh := _mesh(cluster, members, sheet)):
        return mesh
    links, rates = cluster.link_of[hops], link_shares(cluster.link_of[hops], cluster.bandwidth[hops])
    fastest_pcie = PCIE_SIGNALLING[sheet.pcie_generation] if sheet else max(PCIE_SIGNALLING.values())
    pcie_hops = int((cluster.bandwidth[hops] <= fastest_pcie).sum())
    # Behind a switch, all that a device sends takes one link.
    is_switched = (
        len(members) > 2 and len(set(cluster.link_of[members[0], members[1:]])) == 1 and not pcie_hops
    )
    switch_adds = is_switched and sheet is not None and sheet.architecture in _SWITCHES_THAT_ADD
    medium = "pcie" if pcie_hops else "nvlink"
    return HostLinks(
        float(rates.min()), float(cluster.latency[hops].max()), medium, pcie_hops, switch_adds, links
    )


def _mesh(cluster: Cluster, members: Ints, sheet: Datasheet) -> HostLinks | None:
    """Where pairs have NVLinks of their own, NCCL runs several rings at once, and so fills all of them."""
    if not sheet.nvlinks or len(members) > _LARGEST_MESH:
        return None
    pairs = np.ix_(members, members)
    links, rates = cluster.link_of[pairs], cluster.bandwidth[pairs]
    np.fill_diagonal(rates, 0)
    counts = rates / sheet.nvlink_bandwidth
    is_own = (links[:, :, None] == links[:, None, :]).sum(axis=2) == 1
    is_nvlink = is_own & (counts > 0) & (abs(counts - counts.round()) < 1e-6)
    if sheet.is_card:  # a PCIe link may have the rate of a few NVLinks by chance
        is_nvlink &= rates > PCIE_SIGNALLING[sheet.pcie_generation]
    is_connected = np.linalg.matrix_power(is_nvlink | np.eye(len(members), dtype=bool), len(members)).all()
    if not is_connected or (counts.round() * is_nvlink).sum(axis=1).max() > sheet.nvlinks:
        return None
    rate, latency = (rates * is_nvlink).sum(axis=1).min(), cluster.latency[pairs][is_nvlink].max()
    return HostLinks(float(rate), float(latency), "nvlink", 0, False, links[is_nvlink])


def _network(cluster: Cluster, host_groups: list[Ints]) -> tuple[float, float, Ints]:
    """Each host sends to the next through all the network cards that its ranks have."""
    if len(host_groups) == 1:
        return math.inf, 0.0, ints([])
    receivers = [
        np.resize(after, len(members))
        for members, after in zip(host_groups, [*host_groups[1:], host_groups[0]], strict=True)
    ]
    hops = np.hstack(host_groups), np.hstack(receivers)
    links, rates = cluster.link_of[hops], link_shares(cluster.link_of[hops], cluster.bandwidth[hops])
    by_host = np.add.reduceat(rates, np.cumsum([0, *map(len, host_groups[:-1])]))
    return float(by_host.min()), float(cluster.latency[hops].max()), np.unique(links)


def link_shares(links: Ints, rates: Floats) -> Floats:
    """What each hop gets of its link, when all send at once."""
    _, which, users = np.unique(links, return_inverse=True, return_counts=True)
    return rates / users[which]

"""From a cluster file's `link`, `network` and `links` to the link between each pair of devices."""

from typing import Any, NamedTuple

import numpy as np

from laplacer.errors import LaplacerError
from laplacer.problem.arrays import Floats, Ints, number_by_first
from laplacer.problem.cluster_description import Description, Link
from laplacer.problem.hardware import MAX_DEVICES

_MOST_PAIRS = 8 * MAX_DEVICES**2  # that the entries of `links` may name, repeats included


class Wiring(NamedTuple):
    latency: Floats
    bandwidth: Floats
    link_of: Ints
    unused_routes: list[int]  # the entries of `links` that end up joining no pair


def wire(description: Description, host_of: Ints) -> Wiring:
    """Latency, bandwidth and physical link of each ordered pair. Later entries win."""
    count = len(host_of)
    if (named := sum(len(one.senders) * len(one.receivers) for one in description.links)) > _MOST_PAIRS:
        raise LaplacerError(f"links names {named:,} pairs, past the limit of {_MOST_PAIRS:,}. Drop repeats.")
    latency, bandwidth = np.zeros((count, count)), np.zeros((count, count))
    own_link = np.arange(count * count).reshape(count, count)
    link_of, shared_links = own_link.copy(), dict[object, int]()

    def connect(senders: Any, receivers: Any, link: Link) -> None:
        pairs = np.ix_(senders, receivers)
        latency[pairs], bandwidth[pairs], link_of[pairs] = link.latency, link.bandwidth, own_link[pairs]
        if link.shared:
            key = link.shared if isinstance(link.shared, str) else object()
            link_of[pairs] = count * count + shared_links.setdefault(key, len(shared_links))

    for host in range(host_of.max() + 1):
        inside, outside = np.flatnonzero(host_of == host), np.flatnonzero(host_of != host)
        if description.link:
            connect(inside, np.arange(count), description.link)
        if network := description.network:
            card = network.model_copy(update={"bandwidth": network.bandwidth / network.cards})
            for behind_card in np.array_split(inside, min(network.cards, len(inside))):
                connect(behind_card, outside, card)
    route_of = np.full((count, count), -1)
    for index, route in enumerate(description.links):
        if unknown := [d for d in route.senders + route.receivers if not 0 <= d < count]:
            raise LaplacerError(f"links[{index}] names device {unknown[0]}. Use 0 to {count - 1}.")
        ends = route.senders, route.receivers
        for senders, receivers in (ends, ends[::-1]) if route.both_ways else (ends,):
            connect(senders, receivers, route)
            route_of[np.ix_(senders, receivers)] = index
    for array, own_value in ((latency, 0), (bandwidth, np.inf), (link_of, -1), (route_of, -1)):
        np.fill_diagonal(array, own_value)
    if not bandwidth.all():
        sender, receiver = np.argwhere(bandwidth == 0)[0]
        raise LaplacerError(
            f"no link leads from device {sender} to device {receiver}. "
            "Add one for all pairs, such as `link: {bandwidth: 12 GB/s, latency: 10 us}`."
        )
    unused = np.flatnonzero(np.bincount(route_of.ravel() + 1, minlength=len(description.links) + 1)[1:] == 0)
    return Wiring(latency, bandwidth, number_by_first(link_of.ravel()).reshape(count, count), unused.tolist())

"""Trees over ranks, each given as every rank's parent, with -1 for the root."""

from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any

from laplacer.errors import LaplacerError

MAX_RANKS = 2**20


def whole_number(name: str, value: Any, least: int, most: int = MAX_RANKS) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise LaplacerError(f"{name} = {value!r}. Give a whole number from {least} to {most:,}.")
    return int(value)


def knomial_tree(size: int, radix: int, root: int = 0) -> list[int]:
    """Counting ranks from the root, a rank's parent is itself with its lowest non-zero digit cleared."""
    size, radix = whole_number("size", size, 1), whole_number("radix", radix, 2)
    root = whole_number("root", root, 0, size - 1)
    parents = [-1] * size
    for distance in range(1, size):
        place = radix
        while distance % place == 0:
            place *= radix
        parents[(root + distance) % size] = (root + distance - distance % place) % size
    return parents


def binomial_tree(size: int, root: int = 0) -> list[int]:
    return knomial_tree(size, 2, root)


def hierarchical_tree(hosts: Iterable[Hashable], radix: int = 2, root: int = 0) -> list[int]:
    """A k-nomial tree inside each host, under one over the hosts' leaders. `hosts` labels each rank."""
    host_groups = ranks_by_host(hosts, root)
    parents = [-1] * sum(map(len, host_groups))
    leaders = [members[0] for members in host_groups]
    for members in (*host_groups, leaders):
        for rank, parent in zip(members[1:], knomial_tree(len(members), radix)[1:], strict=True):
            parents[rank] = members[parent]
    return parents


def host_labels(hosts: Any) -> tuple[Hashable, ...]:
    """The labels as a tuple. A tensor is made a list first, since its elements would hash by identity."""
    try:
        labels = tuple(hosts.tolist() if hasattr(hosts, "tolist") else hosts)
        hash(labels)
    except TypeError:
        raise LaplacerError(
            f"hosts = {hosts!r}. Give a list with a name or a number for each rank."
        ) from None
    return labels


def ranks_by_host(hosts: Iterable[Hashable], root: int) -> list[list[int]]:
    """Each host's ranks. The root is the first rank of the first host."""
    labels, host_groups = host_labels(hosts), dict[Hashable, list[int]]()
    size = whole_number("the number of ranks", len(labels), 1)
    for rank in (*range(whole_number("root", root, 0, size - 1), size), *range(root)):
        host_groups.setdefault(labels[rank], []).append(rank)
    return list(host_groups.values())

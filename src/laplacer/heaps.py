"""Binary min-heaps of (key, item) for kernels, several to one pair of arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laplacer.jit import step


class Heaps(NamedTuple):
    """Heap `h` holds `size[h]` entries from `start[h]` on. Equal keys leave in the order of their items."""

    key: NDArray[np.float64]
    item: NDArray[np.uint32]
    start: NDArray[np.uint32]
    size: NDArray[np.uint32]


def new_heaps(capacities: ArrayLike) -> Heaps:
    start = np.append(0, np.cumsum(capacities)).astype(np.uint32)
    return Heaps(np.zeros(start[-1]), np.zeros(start[-1], np.uint32), start, np.zeros_like(start[1:]))


@step
def least_key(heaps: Heaps, heap: int) -> Any:
    return heaps.key[heaps.start[heap]] if heaps.size[heap] else np.inf


@step
def least_item(heaps: Heaps, heap: int) -> Any:
    return heaps.item[heaps.start[heap]]


@step
def _precedes(heaps: Heaps, slot: int, key: float, item: int) -> Any:
    return heaps.key[slot] < key or (heaps.key[slot] == key and heaps.item[slot] < item)


@step
def push(heaps: Heaps, heap: int, key: float, item: int) -> None:
    base, hole = np.int64(heaps.start[heap]), np.int64(heaps.size[heap])
    heaps.size[heap] += 1
    while hole and not _precedes(heaps, base + (hole - 1) // 2, key, item):
        parent = base + (hole - 1) // 2
        heaps.key[base + hole], heaps.item[base + hole] = heaps.key[parent], heaps.item[parent]
        hole = parent - base
    heaps.key[base + hole], heaps.item[base + hole] = key, item


@step
def pop(heaps: Heaps, heap: int) -> Any:
    heaps.size[heap] -= 1
    base, count, hole = np.int64(heaps.start[heap]), np.int64(heaps.size[heap]), np.int64(0)
    least, key, item = heaps.item[base], heaps.key[base + count], heaps.item[base + count]
    while 2 * hole + 1 < count:
        child = base + 2 * hole + 1
        if child + 1 < base + count and _precedes(heaps, child + 1, heaps.key[child], heaps.item[child]):
            child += 1
        if not _precedes(heaps, child, key, item):
            break
        heaps.key[base + hole], heaps.item[base + hole] = heaps.key[child], heaps.item[child]
        hole = child - base
    heaps.key[base + hole], heaps.item[base + hole] = key, item
    return np.int64(least)

"""Partition-based reordering: numbering nodes so that their edges fall into few 8×8 tiles."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

TILE = 8


def tile_order(count: int, row: np.ndarray, column: np.ndarray) -> np.ndarray:
    """The nodes in an order found by recursive bisection, or in their own if that fills no more tiles."""
    apart = row != column
    adjacency = csr_array((np.ones(apart.sum()), (row[apart], column[apart])), shape=(count, count))
    orders = (np.arange(count), _bisect(adjacency))
    return min(orders, key=lambda order: count_tiles(order, row, column))


def count_tiles(order: np.ndarray, row: np.ndarray, column: np.ndarray) -> int:
    block = np.argsort(order) // TILE
    return len(np.unique(block[row] * len(order) + block[column]))


def _bisect(adjacency: csr_array) -> np.ndarray:
    """Cut a breadth-first order at a tile's border, improve the cut, and do the same in both halves."""
    count = adjacency.shape[0]
    if count <= TILE or not adjacency.nnz:
        return np.arange(count)
    side = np.ones(count)
    side[reverse_cuthill_mckee(adjacency, symmetric_mode=True)[: -(-count // TILE) // 2 * TILE]] = -1
    _swap_across(adjacency, side)
    halves = (np.flatnonzero(side < 0), np.flatnonzero(side > 0))
    return np.concatenate([half[_bisect(adjacency[half][:, half])] for half in halves])


def _swap_across(adjacency: csr_array, side: np.ndarray) -> None:
    """Move the best node of one side, then of the other, for as long as that cuts fewer edges."""
    while True:
        trial, saved = side.copy(), 0.0
        for origin in (-1, 1):
            gain = np.where(side == origin, -trial * (adjacency @ trial), -np.inf)
            node = gain.argmax()
            saved += gain[node]
            trial[node] = -origin
        if saved <= 0:
            return
        side[:] = trial

"""Array types, and the compressed row lists that every kernel walks."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int32]
Bools = NDArray[np.bool_]


def ints(values: ArrayLike) -> Ints:
    """A fresh, writable int32 array, so that a kernel is compiled for one array type only."""
    return np.array(values, dtype=np.int32, order="C")


def floats(values: ArrayLike) -> Floats:
    """A fresh, writable float64 array."""
    return np.array(values, dtype=np.float64, order="C")


def as_given(values: ArrayLike) -> NDArray[Any]:
    """A user's values as an array, without a change of dtype. Rows of unequal lengths give `object`."""
    try:
        return np.asarray(values)
    except ValueError:
        return np.fromiter(values, object)  # type: ignore[arg-type]


def row_starts(rows: NDArray[Any], num_rows: int) -> Ints:
    """Where each row begins, and the last one ends, in a list sorted by row."""
    return ints(np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=num_rows))]))


def by_row(rows: NDArray[Any], values: NDArray[Any], num_rows: int) -> tuple[Ints, Ints]:
    """`(starts, items)`: row r's values are `items[starts[r]:starts[r + 1]]`, in their given order."""
    return row_starts(rows, num_rows), ints(values[np.argsort(rows, kind="stable")])


def positions(order: NDArray[Any]) -> Ints:
    """The inverse of a permutation: where each item stands in it."""
    where = np.empty(len(order), np.int32)
    where[order] = np.arange(len(order))
    return where


def number_by_first(labels: NDArray[Any]) -> Ints:
    """Rename labels 0, 1, ... in order of first appearance."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return positions(np.argsort(first))[inverse]

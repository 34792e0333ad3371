"""Turning rows of CSR into the arrays that each format's kernel takes."""

from typing import Any

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from laplacer.jit import cached_njit
from laplacer.spmv.kernels import LANES, TILE
from laplacer.spmv.matrix import Rows

FORMATS = ("csr", "coo", "ell", "dia", "hyb")
WINDOW = 2048  # CSR sorts this many rows at a time by length, which keeps y and most of x local
LONG_ROW = 255  # and leaves longer rows unsorted among themselves

_compile = cached_njit(nogil=True)


def pack(rows: Rows, format: str, width: int) -> tuple[NDArray, ...]:
    """`width` is the padded row length of ELL and HYB, or DIA's number of diagonals."""
    if format == "csr":
        return _sorted_rows(rows)
    if format == "dia":
        return _diagonals(rows, width)
    head = _heads(rows, width) if format != "coo" else ()
    tail = _tails(rows, width) if format != "ell" else ()
    return head + tail


def _sorted_rows(rows: Rows) -> tuple[NDArray, ...]:
    count = int(rows.starts[-1] - rows.starts[0])
    order = np.empty(len(rows.starts) - 1, rows.starts.dtype)
    columns, values = np.empty(count, rows.columns.dtype), np.empty(count, rows.values.dtype)
    out = Rows(np.zeros_like(rows.starts), columns, values)
    _order_by_length(rows.starts, order)
    _fill_in_order(rows, order, out)
    return order, *out


def _heads(rows: Rows, width: int) -> tuple[NDArray, ...]:
    shape = (-(-(len(rows.starts) - 1) // LANES), width, LANES)
    head = np.zeros(shape, rows.columns.dtype), np.zeros(shape, rows.values.dtype)
    _fill_heads(rows, *head)
    return head


def _tails(rows: Rows, skip: int) -> tuple[NDArray, ...]:
    count = np.maximum(np.diff(rows.starts).astype(np.int64) - skip, 0).sum()
    tail = tuple(np.empty(count, array.dtype) for array in rows)
    _fill_tails(rows, skip, *tail)
    return tail


def _diagonals(rows: Rows, count: int) -> tuple[NDArray, ...]:
    offsets = find_diagonals(rows.starts, rows.columns, np.empty(count + 1, np.int64))
    values = np.zeros((-(-(len(rows.starts) - 1) // TILE), len(offsets), TILE), rows.values.dtype)
    _fill_diagonals(rows, offsets, values)
    return offsets, values


@_compile
def find_diagonals(starts: NDArray, columns: NDArray, found: NDArray) -> NDArray:
    """The sorted distinct values of column - row, as a part of `found`. Stops when that is full."""
    count = 0
    for row in range(len(starts) - 1):
        at = 0
        for k in range(uint64(starts[row]), uint64(starts[row + 1])):
            offset = np.int64(columns[k]) - row
            while at < count and found[at] < offset:
                at += 1
            if at == count or found[at] != offset:
                for later in range(count, at, -1):
                    found[later] = found[later - 1]
                found[at] = offset
                count += 1
                if count == len(found):
                    return found
            at += 1
    return found[:count]


@_compile
def _fill_diagonals(rows: Rows, offsets: NDArray, out: NDArray) -> None:
    starts, columns, values = rows
    for row in range(len(starts) - 1):
        diagonal = 0
        for k in range(uint64(starts[row]), uint64(starts[row + 1])):
            while offsets[diagonal] < np.int64(columns[k]) - row:
                diagonal += 1
            out[row // TILE, diagonal, row % TILE] = values[k]


@_compile
def _fill_heads(rows: Rows, out_columns: NDArray, out_values: NDArray) -> None:
    """Padding keeps column 0, which stays in the cache."""
    starts, columns, values = rows
    for row in range(len(starts) - 1):
        first = np.int64(starts[row])
        for k in range(min(out_values.shape[1], np.int64(starts[row + 1]) - first)):
            out_columns[row // LANES, k, row % LANES] = columns[first + k]
            out_values[row // LANES, k, row % LANES] = values[first + k]


@_compile
def _fill_tails(rows: Rows, skip: int, out_rows: NDArray, out_columns: NDArray, out_values: NDArray) -> None:
    starts, columns, values = rows
    at = 0
    for row in range(len(starts) - 1):
        for k in range(np.int64(starts[row]) + skip, np.int64(starts[row + 1])):
            out_rows[at], out_columns[at], out_values[at] = row, columns[k], values[k]
            at += 1


@_compile
def _sort_key(starts: NDArray, row: int) -> int:
    length: Any = np.int64(starts[row + 1] - starts[row])
    return min(length, LONG_ROW)


@_compile
def _order_by_length(starts: NDArray, order: NDArray) -> None:
    """A counting sort of each window."""
    place = np.empty(LONG_ROW + 2, np.int64)
    for first in range(0, len(order), WINDOW):
        stop = min(first + WINDOW, len(order))
        place[:] = 0
        place[0] = first
        for row in range(first, stop):
            place[_sort_key(starts, row) + 1] += 1
        for length in range(LONG_ROW):
            place[length + 1] += place[length]
        for row in range(first, stop):
            length = _sort_key(starts, row)
            order[place[length]] = row
            place[length] += 1


@_compile
def _fill_in_order(rows: Rows, order: NDArray, out: Rows) -> None:
    """The layout that `kernels.csr` describes."""
    starts, columns, values = rows
    for i in range(len(order)):
        out.starts[i + 1] = out.starts[i] + (starts[order[i] + uint64(1)] - starts[order[i]])
    for first in range(0, len(order), LANES):
        lanes = min(LANES, len(order) - first)
        common: Any = len(values) if lanes == LANES else 0
        for i in range(first, first + lanes):
            common = min(common, np.int64(out.starts[i + 1] - out.starts[i]))
        for lane in range(lanes):
            source, start = np.int64(starts[order[first + lane]]), np.int64(out.starts[first + lane])
            for k in range(np.int64(out.starts[first + lane + 1]) - start):
                shared, own = (
                    np.int64(out.starts[first]) + k * LANES + lane,
                    start + (LANES - 1 - lane) * common + k,
                )
                to, at = uint64(shared if k < common else own), uint64(source + k)
                out.columns[to], out.values[to] = columns[at], values[at]

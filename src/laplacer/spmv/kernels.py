"""Compiled products, one per format. They release the GIL, so threads run them side by side.

Every kernel adds a row's terms from left to right, without fast-math. The result is therefore the
same to the last bit whatever the formats and the split. Indices are unsigned, which spares numba's
test for negative ones. A padded kernel returns True if it wrote a NaN, which may be padding's 0 × inf.
"""

from typing import Any

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from laplacer.jit import cached_njit
from laplacer.spmv.prefetch import prefetch

LANES = 4  # rows that CSR and ELL take in step, so that four sums are in flight
TILE = 256  # rows of DIA whose sums stay in the first-level cache while the diagonals pass
STREAM_AHEAD = 256  # entries: the hardware's own prefetching starts afresh at every page

# Nothing here allocates, and counting references to arrays would cost more than the arithmetic.
_compile = cached_njit(nogil=True, _nrt=False)
_inline = cached_njit(_nrt=False, forceinline=True)


@_inline
def _stream(columns: NDArray, values: NDArray, k: int) -> None:
    prefetch(columns, k + uint64(STREAM_AHEAD))
    prefetch(values, k + uint64(STREAM_AHEAD))


@_inline
def _term(columns: NDArray, values: NDArray, x: NDArray, k: int) -> Any:
    return values[k] * x[columns[k]]


@_inline
def _continue_sum(total: Any, start: int, stop: int, columns: NDArray, values: NDArray, x: NDArray) -> Any:
    for k in range(start, stop):
        _stream(columns, values, k)
        total += _term(columns, values, x, k)
    return total


@_compile
def csr(order: NDArray, starts: NDArray, columns: NDArray, values: NDArray, x: NDArray, y: NDArray) -> bool:
    """y[order[i]] = the sum of values[k] x[columns[k]] over that row's starts[i + 1] - starts[i] entries.

    Rows are stored with their like in length, so loops end predictably. Four rows' entries alternate for
    as long as all have some, and then come the rest of each: so the arrays are read straight through.
    """
    zero, grouped = y.dtype.type(0), len(y) - len(y) % LANES
    for i in range(0, grouped, LANES):
        p, q, r, s = uint64(starts[i]), uint64(starts[i + 1]), uint64(starts[i + 2]), uint64(starts[i + 3])
        end = uint64(starts[i + 4])
        common = min(q - p, r - q, s - r, end - s)
        a = b = c = d = zero
        k = p
        for _ in range(common):
            _stream(columns, values, k)
            a += _term(columns, values, x, k)
            b += _term(columns, values, x, k + uint64(1))
            c += _term(columns, values, x, k + uint64(2))
            d += _term(columns, values, x, k + uint64(3))
            k += uint64(LANES)
        if k != end:
            q, r, s = q + common * uint64(3), r + common * uint64(2), s + common  # where their rests start
            a = _continue_sum(a, k, q, columns, values, x)
            b = _continue_sum(b, q, r, columns, values, x)
            c = _continue_sum(c, r, s, columns, values, x)
            d = _continue_sum(d, s, end, columns, values, x)
        y[order[i]], y[order[i + 1]], y[order[i + 2]], y[order[i + 3]] = a, b, c, d
    for i in range(grouped, len(y)):
        y[order[i]] = _continue_sum(zero, uint64(starts[i]), uint64(starts[i + 1]), columns, values, x)
    return False


@_compile
def csr_many(starts: NDArray, columns: NDArray, values: NDArray, x: NDArray, y: NDArray) -> None:
    """Plain CSR for the columns of x (n, vectors) at once: each entry is read once for all of them."""
    for row in range(len(y)):
        for vector in range(x.shape[1]):
            y[row, vector] = 0
        for k in range(uint64(starts[row]), uint64(starts[row + 1])):
            value, column = values[k], columns[k]
            for vector in range(x.shape[1]):
                y[row, vector] += value * x[column, vector]


@_compile
def add_coo(rows: NDArray, columns: NDArray, values: NDArray, x: NDArray, y: NDArray) -> None:
    """y[rows[k]] += values[k] x[columns[k]]. No branch depends on a row's length."""
    for k in range(uint64(len(values))):
        _stream(columns, values, k)
        y[rows[k]] += values[k] * x[columns[k]]


@_compile
def coo(rows: NDArray, columns: NDArray, values: NDArray, x: NDArray, y: NDArray) -> bool:
    for row in range(len(y)):
        y[row] = 0
    add_coo(rows, columns, values, x, y)
    return False


@_compile
def ell(columns: NDArray, values: NDArray, x: NDArray, y: NDArray) -> bool:
    """y[LANES g + lane] = Σ_k values[g, k, lane] x[columns[g, k, lane]]."""
    saw_nan = False
    for group in range(len(values)):
        a = b = c = d = y.dtype.type(0)
        for k in range(values.shape[1]):
            a += values[group, k, 0] * x[columns[group, k, 0]]
            b += values[group, k, 1] * x[columns[group, k, 1]]
            c += values[group, k, 2] * x[columns[group, k, 2]]
            d += values[group, k, 3] * x[columns[group, k, 3]]
        saw_nan |= np.isnan((a + b) + (c + d))
        row = group * LANES
        if row + LANES <= len(y):
            y[row], y[row + 1], y[row + 2], y[row + 3] = a, b, c, d
        else:
            for lane in range(len(y) - row):
                y[row + lane] = (a, b, c, d)[lane]
    return saw_nan


@_compile
def hyb(
    head_columns: NDArray,
    head_values: NDArray,
    rows: NDArray,
    columns: NDArray,
    values: NDArray,
    x: NDArray,
    y: NDArray,
) -> bool:
    """The first entries of each row as ELL, then the rest as COO."""
    saw_nan = ell(head_columns, head_values, x, y)
    add_coo(rows, columns, values, x, y)
    return saw_nan


@_compile
def dia(offsets: NDArray, values: NDArray, x: NDArray, y: NDArray) -> bool:
    """y[i] = Σ_d values[i // TILE, d, i % TILE] x[i + offsets[d]], where that column exists."""
    saw_nan = False
    for tile in range(len(values)):
        first = tile * TILE
        count = min(TILE, len(y) - first)
        for i in range(uint64(count)):
            y[uint64(first) + i] = 0
        for d in range(len(offsets)):
            shift = first + offsets[d]
            skip = max(0, -shift)
            length = max(0, min(count, len(x) - shift) - skip)
            row, slot, column = uint64(first + skip), uint64(skip), uint64(shift + skip)
            for i in range(uint64(length)):
                y[row + i] += values[tile, d, slot + i] * x[column + i]
        for i in range(uint64(count)):
            saw_nan |= np.isnan(y[uint64(first) + i])
    return saw_nan


PRODUCTS = {"csr": csr, "coo": coo, "ell": ell, "dia": dia, "hyb": hyb}

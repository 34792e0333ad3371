"""Each slot's features times its relation's weight, on the CPU.

For narrow layers these loops beat a batched BLAS product: they read rows where they lie, and keep a
block of 4 rows by 32 columns in registers. Widths are multiples of 32, and chunks of 4.
"""

from typing import Any

import numba
import numpy as np

from laplacer.simd import full, load, store

LANES = 32

_compile = numba.njit(cache=True, nogil=True, _nrt=False)


@numba.njit(cache=True, _nrt=False, forceinline=True)
def _add(out: np.ndarray, offset: int, values: Any) -> None:
    store(out, offset, load(out, offset, LANES) + values)


@_compile
def multiply(
    out: np.ndarray,
    target: np.ndarray,
    x: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    relation: np.ndarray,
) -> None:
    """out[target[s]] += x[source[s]] @ weight[r], for each slot s in a chunk of relation r."""
    _, depth, width = weight.shape
    for s in range(0, len(source), 4):
        matrix = relation[s * len(relation) // len(source)] * depth * width
        xa, xb, xc, xd = x[source[s]], x[source[s + 1]], x[source[s + 2]], x[source[s + 3]]
        for column in range(0, width, LANES):
            a = b = c = d = full(out, 0, LANES)
            for k in range(depth):
                row = load(weight, matrix + k * width + column, LANES)
                a, b, c, d = a + row * xa[k], b + row * xb[k], c + row * xc[k], d + row * xd[k]
            _add(out, target[s] * width + column, a)
            _add(out, target[s + 1] * width + column, b)
            _add(out, target[s + 2] * width + column, c)
            _add(out, target[s + 3] * width + column, d)


@_compile
def add_outer_products(
    out: np.ndarray, relation: np.ndarray, x: np.ndarray, source: np.ndarray, grad: np.ndarray
) -> None:
    """out[r] += outer(x[source[s]], grad[s]), for each slot s in a chunk of relation r."""
    _, depth, width = out.shape
    for chunk in range(len(relation)):
        size = len(source) // len(relation)
        for k in range(0, depth, 4):
            for column in range(0, width, LANES):
                a = b = c = d = full(out, 0, LANES)
                for s in range(chunk * size, (chunk + 1) * size):
                    row, four = load(grad, s * width + column, LANES), x[source[s], k:]
                    a, b, c, d = a + row * four[0], b + row * four[1], c + row * four[2], d + row * four[3]
                into = (relation[chunk] * depth + k) * width + column
                _add(out, into, a)
                _add(out, into + width, b)
                _add(out, into + 2 * width, c)
                _add(out, into + 3 * width, d)

"""Each slot's features times its relation's weight, on the CPU.

For narrow layers these loops beat a batched BLAS product: they read rows where they lie, copy no
weight, and keep a block of 4 rows by 32 columns in registers. Chunks are multiples of 4 slots. A row's
last block is masked; the others are compiled apart from it, as masks are slow on some processors.
"""

from typing import Any

import numba
import numpy as np

from laplacer.simd import full, load_first, store_first

LANES = 32

_compile = numba.njit(cache=True, nogil=True, _nrt=False)
_inline = numba.njit(cache=True, _nrt=False, forceinline=True)


@_inline
def _add(out: np.ndarray, offset: int, count: int, values: Any) -> None:
    store_first(out, offset, count, load_first(out, offset, count, LANES) + values)


@_inline
def _multiply_block(
    out: np.ndarray, into: Any, rows: Any, weight: np.ndarray, column: int, count: int
) -> None:
    """Add `count` columns of four `rows` times `weight` to the four rows of `out` named by `into`."""
    depth, width = weight.shape
    xa, xb, xc, xd = rows
    a = b = c = d = full(out, 0, LANES)
    for k in range(depth):
        row = load_first(weight, k * width + column, count, LANES)
        a, b, c, d = a + row * xa[k], b + row * xb[k], c + row * xc[k], d + row * xd[k]
    _add(out, into[0] * width + column, count, a)
    _add(out, into[1] * width + column, count, b)
    _add(out, into[2] * width + column, count, c)
    _add(out, into[3] * width + column, count, d)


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
    rest = out.shape[1] % LANES
    whole = out.shape[1] - rest
    for s in range(0, len(source), 4):
        matrix = weight[relation[s * len(relation) // len(source)]]
        rows = x[source[s]], x[source[s + 1]], x[source[s + 2]], x[source[s + 3]]
        for column in range(0, whole, LANES):
            _multiply_block(out, target[s:], rows, matrix, column, LANES)
        if rest:
            _multiply_block(out, target[s:], rows, matrix, whole, rest)


@_inline
def _outer_block(
    out: np.ndarray, x: np.ndarray, nodes: np.ndarray, grad: np.ndarray, k: int, column: int, count: int
) -> None:
    """Add x[nodes]ᵀ grad to `count` columns of `out`, in its rows k to k + 3 where it has them."""
    last, width = len(out) - 1, out.shape[1]
    kb, kc, kd = min(k + 1, last), min(k + 2, last), min(k + 3, last)
    a = b = c = d = full(out, 0, LANES)
    for s in range(len(nodes)):
        row, own = load_first(grad, s * width + column, count, LANES), x[nodes[s]]
        a, b, c, d = a + row * own[k], b + row * own[kb], c + row * own[kc], d + row * own[kd]
    _add(out, k * width + column, count, a)
    if kb > k:
        _add(out, kb * width + column, count, b)
    if kc > kb:
        _add(out, kc * width + column, count, c)
    if kd > kc:
        _add(out, kd * width + column, count, d)


@_compile
def add_outer_products(
    out: np.ndarray, relation: np.ndarray, x: np.ndarray, source: np.ndarray, grad: np.ndarray
) -> None:
    """out[r] += outer(x[source[s]], grad[s]), for each slot s in a chunk of relation r."""
    rest = out.shape[2] % LANES
    whole = out.shape[2] - rest
    for chunk in range(len(relation)):
        size = len(source) // len(relation)
        matrix, nodes, rows = out[relation[chunk]], source[chunk * size :][:size], grad[chunk * size :]
        for k in range(0, len(matrix), 4):
            for column in range(0, whole, LANES):
                _outer_block(matrix, x, nodes, rows, k, column, LANES)
            if rest:
                _outer_block(matrix, x, nodes, rows, k, whole, rest)

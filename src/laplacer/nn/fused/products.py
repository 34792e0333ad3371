"""Each slot's features times its relation's weight, on the CPU.

On one core these loops beat a batched BLAS product: they read rows where they lie, need no copy of a
weight for each chunk, and keep a block of 4 rows by 32 columns in registers. Chunks are multiples of 4
slots, and a row's last block is masked.
"""

from typing import Any

import numpy as np

from laplacer.jit import cached_njit
from laplacer.simd import full, load, load_first, store, store_first

LANES = 32

_compile = cached_njit(nogil=True, _nrt=False)
_inline = cached_njit(_nrt=False, forceinline=True)


@_inline
def _add(out: np.ndarray, offset: int, count: int, values: Any) -> None:
    if count == LANES:  # masks are slow on some processors
        store(out, offset, load(out, offset, LANES) + values)
    else:
        store_first(out, offset, count, load_first(out, offset, count, LANES) + values)


@_inline
def _fill_panel(panel: np.ndarray, weight: np.ndarray, column: int, count: int, transposed: bool) -> None:
    """Columns side by side stay in the cache while a chunk's rows pass, however wide the weight is."""
    if transposed:
        for j in range(count):
            for k in range(len(panel)):
                panel[k, j] = weight[column + j, k]
    else:
        for k in range(len(panel)):
            store(panel, k * LANES, load_first(weight, k * weight.shape[1] + column, count, LANES))


def multiply(
    out: np.ndarray,
    target: np.ndarray,
    x: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    relation: np.ndarray,
    transposed: bool = False,
) -> None:
    """out[target[s]] += x[source[s]] @ weight[r] (or its transpose), for each slot s of relation r."""
    _multiply(out, target, x, source, weight, relation, transposed, np.zeros((x.shape[1], LANES), x.dtype))


@_compile
def _multiply(
    out: np.ndarray,
    target: np.ndarray,
    x: np.ndarray,
    source: np.ndarray,
    weight: np.ndarray,
    relation: np.ndarray,
    transposed: bool,
    panel: np.ndarray,
) -> None:
    width = out.shape[1]
    for chunk in range(len(relation)):
        size = len(source) // len(relation)
        for column in range(0, width, LANES):
            count = min(LANES, width - column)
            _fill_panel(panel, weight[relation[chunk]], column, count, transposed)
            for s in range(chunk * size, (chunk + 1) * size, 4):
                xa, xb, xc, xd = x[source[s]], x[source[s + 1]], x[source[s + 2]], x[source[s + 3]]
                a = b = c = d = full(out, 0, LANES)
                for k in range(len(panel)):
                    row = load(panel, k * LANES, LANES)
                    a, b, c, d = a + row * xa[k], b + row * xb[k], c + row * xc[k], d + row * xd[k]
                _add(out, target[s] * width + column, count, a)
                _add(out, target[s + 1] * width + column, count, b)
                _add(out, target[s + 2] * width + column, count, c)
                _add(out, target[s + 3] * width + column, count, d)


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

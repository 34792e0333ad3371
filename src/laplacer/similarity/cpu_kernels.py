"""The compiled solver: conjugate gradients on a product graph that is never stored.

Vectors over node pairs are flat (n, n′) matrices. The 8 lanes run over a block of the second graph.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from laplacer.jit import cached_njit
from laplacer.simd import exp, full, gather, load, one_if_zero, sqrt, store, total
from laplacer.similarity.packing import Packed

LANES = 8

# These allocate nothing, and counting references to their arrays would cost more than the arithmetic.
_inner = cached_njit(_nrt=False, error_model="numpy")
_inline = cached_njit(_nrt=False, error_model="numpy", forceinline=True)


class Scratch(NamedTuple):
    """One thread's memory."""

    vectors: np.ndarray  # (7, n * n′) for the largest pair
    gathered: np.ndarray  # (8 * the most strips of a block,)
    memo: np.ndarray  # a fixed number of edge kernel values, kept from a pair's first iteration


@_inline
def _alike(features: np.ndarray, mismatch: np.ndarray, group: int, lane: int, others: int) -> Any:
    """The base kernels' product, between one node or arc and the 8 of a block or strip."""
    count = features.shape[1]
    product, exponent = full(features, 1, LANES), full(features, 0, LANES)
    for f in range(count):
        gap = load(features, (others * count + f) * LANES, LANES) - features[group, f, lane]
        if f < len(mismatch):
            product *= one_if_zero(gap, mismatch[f])
        else:
            exponent -= gap * gap
    return product * exp(exponent) if count > len(mismatch) else product


@_inline
def _edges_alike(
    graphs: Packed, strip: int, lane: int, others: int, memo: np.ndarray, at: int, known: bool
) -> Any:
    if known and at < len(memo):
        return load(memo, at, LANES)
    alike = _alike(graphs.edge_features, graphs.edge_mismatch, strip, lane, others)
    if at < len(memo):
        store(memo, at, alike)
    return alike


@_inner
def _walk_rows(
    graphs: Packed, a: int, b: int, p: np.ndarray, y: np.ndarray, scratch: Scratch, known: bool
) -> None:
    """y += W p, from CSR. Each p[j, j′] is gathered once for all arcs of j."""
    first_a, first_b = graphs.first_block[a], graphs.first_block[b]
    width, at = LANES * (graphs.first_block[b + 1] - first_b), 0
    for j in range(LANES * (graphs.first_block[a + 1] - first_a)):
        block, lane = first_a + j // LANES, j % LANES
        arcs = range(graphs.first_strip[block], graphs.first_strip[block] + graphs.row_length[block, lane])
        for other in range(width // LANES if len(arcs) else 0):
            start, stop = graphs.first_strip[first_b + other], graphs.first_strip[first_b + other + 1]
            sums = full(p, 0, LANES)
            for s in range(start, stop):
                term = gather(p, j * width, graphs.column, s * LANES, LANES) * load(
                    graphs.weight, s * LANES, LANES
                )
                store(scratch.gathered, (s - start) * LANES, term)
                sums += term
            for arc in arcs:
                if graphs.edge_features.shape[1]:  # or else the sums are the same for every arc
                    sums = full(p, 0, LANES)
                    for s in range(start, stop):
                        alike = _edges_alike(graphs, arc, lane, s, scratch.memo, at, known)
                        sums += alike * load(scratch.gathered, (s - start) * LANES, LANES)
                        at += LANES
                into = graphs.column[arc, lane] * width + other * LANES
                store(y, into, load(y, into, LANES) + sums * graphs.weight[arc, lane])


@_inline
def _filled_columns(mask: int) -> int:
    """Bit 8j is set if column j of the tile has an arc."""
    mask |= mask >> 4 & 0x0F0F0F0F0F0F0F0F
    return (mask | mask >> 1 | mask >> 2 | mask >> 3) & 0x0101010101010101


@_inner
def _walk_tiles(
    graphs: Packed, a: int, b: int, p: np.ndarray, y: np.ndarray, scratch: Scratch, known: bool
) -> None:
    """y += W p, from tiles: each set bit of the first graph meets each filled column of the second."""
    first_a, first_b = graphs.first_block[a], graphs.first_block[b]
    width, at = LANES * (graphs.first_block[b + 1] - first_b), 0
    for block in range(first_a, graphs.first_block[a + 1]):
        for tile in range(graphs.first_strip[block], graphs.first_strip[block + 1], LANES):
            bits = graphs.mask[tile // LANES]
            while bits:
                arc, lane = tile + trailing_zeros(bits) // LANES, trailing_zeros(bits) % LANES
                bits &= bits - 1
                row = graphs.column[arc, lane] * width
                for other in range(first_b, graphs.first_block[b + 1]):
                    sums = full(p, 0, LANES)
                    for facing in range(graphs.first_strip[other], graphs.first_strip[other + 1], LANES):
                        filled = _filled_columns(graphs.mask[facing // LANES])
                        while filled:
                            s = facing + trailing_zeros(filled) // LANES
                            filled &= filled - 1
                            term = load(graphs.weight, s * LANES, LANES) * p[row + graphs.column[s, 0]]
                            if graphs.edge_features.shape[1]:
                                term *= _edges_alike(graphs, arc, lane, s, scratch.memo, at, known)
                                at += LANES
                            sums += term
                    into = ((block - first_a) * LANES + lane) * width + (other - first_b) * LANES
                    store(y, into, load(y, into, LANES) + sums * graphs.weight[arc, lane])


@_inner
def _start(graphs: Packed, a: int, b: int, root: np.ndarray, unit: np.ndarray, r: np.ndarray) -> None:
    """root = √V, r = the right-hand side, and unit = what turns u into x."""
    k = 0
    for block in range(graphs.first_block[a], graphs.first_block[a + 1]):
        for lane in range(LANES):
            for other in range(graphs.first_block[b], graphs.first_block[b + 1]):
                alike = sqrt(_alike(graphs.node_features, graphs.node_mismatch, block, lane, other))
                degrees = load(graphs.root_degree, other * LANES, LANES) * graphs.root_degree[block, lane]
                store(root, k, alike)
                store(unit, k, alike / (degrees + one_if_zero(degrees, 0)))
                store(r, k, alike * degrees)
                k += LANES


@_inner
def _solve(graphs: Packed, a: int, b: int, tolerance: float, limit: int, scratch: Scratch) -> float:
    """The sum of x, which is left in `scratch.vectors[0]`; NaN if `limit` iterations do not reach it.

    With x = u √V / √(d ⊗ d′) the system is (I - √V Ŵ √V) u = √V √(d ⊗ d′), where Ŵ is the product of the
    packed weights. Conjugate gradients on that are those on the paper's, preconditioned with D V⁻¹.
    """
    size = LANES**2 * (graphs.first_block[a + 1] - graphs.first_block[a])
    size *= graphs.first_block[b + 1] - graphs.first_block[b]
    vectors = scratch.vectors
    x, root, unit, r, p, y, scaled = (
        vectors[0],
        vectors[1],
        vectors[2],
        vectors[3],
        vectors[4],
        vectors[5],
        vectors[6],
    )
    _start(graphs, a, b, root, unit, r)
    zero, steps = full(x, 0, LANES), range(0, size, LANES)
    for k in steps:
        store(x, k, zero)
        store(p, k, zero)
        store(y, k, zero)
    alpha, previous, goal = 0.0, np.inf, 0.0
    for iteration in range(limit + 1):
        squares, errors, sums = zero, zero, zero
        for k in steps:
            solution = load(x, k, LANES) + load(p, k, LANES) * load(unit, k, LANES) * alpha
            residual = load(r, k, LANES) - load(y, k, LANES) * alpha
            store(x, k, solution)
            store(r, k, residual)
            error = residual * load(unit, k, LANES)
            squares, errors, sums = squares + residual * residual, errors + error * error, sums + solution
        if iteration == 0:
            goal = tolerance**2 * total(errors)
        if total(errors) <= goal:
            return total(sums)
        beta, previous = total(squares) / previous, total(squares)
        for k in steps:
            direction = load(r, k, LANES) + load(p, k, LANES) * beta
            store(p, k, direction)
            store(scaled, k, direction * load(root, k, LANES))
            store(y, k, zero)
        if graphs.tiled:
            _walk_tiles(graphs, a, b, scaled, y, scratch, iteration > 0)
        else:
            _walk_rows(graphs, a, b, scaled, y, scratch, iteration > 0)
        curvature = zero
        for k in steps:
            image = load(p, k, LANES) - load(y, k, LANES) * load(root, k, LANES)
            store(y, k, image)
            curvature += image * load(p, k, LANES)
        alpha = previous / total(curvature)
    return np.nan


@cached_njit(nogil=True)
def solve_pairs(
    graphs: Packed, pairs: np.ndarray, tolerance: float, limit: int, scratch: Scratch, out: np.ndarray
) -> None:
    for k in range(len(pairs)):
        out[k] = _solve(graphs, pairs[k, 0], pairs[k, 1], tolerance, limit, scratch)

"""The kernels that use hand-written LLVM, written again in plain numba, to show what the LLVM gains."""

import importlib.util
import math
import time
from contextlib import nullcontext
from unittest.mock import patch

import numba
import numpy as np
from common import RESULTS
from numba import uint64

from laplacer.problem.files import write_atomic
from laplacer.similarity.cpu_kernels import LANES

HEADING = "## Hand-written LLVM against plain numba"
OPTION = {"action": "store_true", "help": "measure only the hand-written LLVM, and keep the other figures"}

# With these flags numba's own vectoriser may reorder sums, as the hand-written vectors do.
_FAST = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
_inline = numba.njit(_nrt=False, forceinline=True, **_FAST)
_compile = numba.njit(nogil=True, **_FAST)


def best_cpu_seconds(job, plain, rounds):
    """The job's least CPU time as it is, and under the patch `plain`.

    The two take turns, so that a slow spell of the machine falls on both.
    """
    best = [math.inf, math.inf]
    for _ in range(rounds):
        for index, variant in enumerate([nullcontext(), plain]):
            with variant:
                job()
                began = time.process_time()
                job()
                best[index] = min(best[index], time.process_time() - began)
    return best


def replace_section(name, *paragraphs):
    """Rewrite the last section of results/<name>.md, which starts at `HEADING`."""
    path = RESULTS / f"{name}.md"
    section = "\n\n".join(paragraphs) + "\n"
    write_atomic(path, path.read_text("utf-8").partition(HEADING)[0].rstrip() + "\n\n" + section)
    print(section)


def _copy_with(name, **replacements):
    """A second copy of a module of kernels, compiled with some of its globals replaced."""
    spec = importlib.util.find_spec(name)
    copy = importlib.util.module_from_spec(spec)
    plain = numba.njit(nogil=True, _nrt=False, error_model="numpy")
    with patch.multiple("laplacer.jit", cached_njit=numba.njit, kernel=plain):  # to leave the cache alone
        spec.loader.exec_module(copy)
    vars(copy).update(replacements)
    return copy


def spmv_kernels():
    return _copy_with("laplacer.spmv.kernels", prefetch=_inline(lambda array, offset: None))


def attention_kernels():
    return _copy_with(
        "laplacer.nn.fused.kernels",
        LANES=1,
        _dot=_dot,
        _add=_add,
        load=_inline(lambda array, offset, lanes: array.flat[offset]),
        store=_store,
        exp=math.exp,
    )


@_inline
def _store(array, offset, value):
    array.flat[offset] = value


@_inline
def _dot(a, i, b, j, count):
    total = a.dtype.type(0)
    for k in range(count):
        total += a.flat[i + k] * b.flat[j + k]
    return total


@_inline
def _add(a, i, b, j, count, scale):
    for k in range(count):
        a.flat[i + k] += a.dtype.type(scale) * b.flat[j + k]


@_inline
def _alike(features, mismatch, group, lane, other_group, other_lane):
    product, exponent = 1.0, 0.0
    for f in range(features.shape[1]):
        gap = features[other_group, f, other_lane] - features[group, f, lane]
        if f < len(mismatch):
            product *= 1.0 if gap == 0 else mismatch[f]
        else:
            exponent -= gap * gap
    return product * math.exp(exponent) if features.shape[1] > len(mismatch) else product


@_compile
def _arcs(graphs, graph):
    """One graph's arcs without padding: rows of a row, a column, a strip and a lane; and the weights."""
    first = graphs.first_block[graph]
    lengths = graphs.row_length[first : graphs.first_block[graph + 1]].ravel()
    arcs, weights, at = np.empty((lengths.sum(), 4), np.uint32), np.empty(lengths.sum()), 0
    for row in range(len(lengths)):
        for k in range(lengths[row]):
            strip, lane = graphs.first_strip[first + row // LANES] + k, row % LANES
            arcs[at, 0], arcs[at, 1], arcs[at, 2], arcs[at, 3] = row, graphs.column[strip, lane], strip, lane
            weights[at] = graphs.weight[strip, lane]
            at += 1
    return arcs, weights


@_compile
def _walk(left, left_weights, right, right_weights, alike, p, y):
    """y += W p. Without edge features, W is a Kronecker product, and two passes over whole rows do it."""
    if alike.size:
        for i in range(len(left)):
            source, into = p[left[i, 1]], y[left[i, 0]]
            for j in range(len(right)):
                into[right[j, 0]] += alike[i, j] * source[right[j, 1]]
        return
    half, whole, width = np.zeros_like(p), np.zeros(p.shape[::-1]), p.shape[1]
    for i in range(len(left)):
        _add(half, left[i, 0] * width, p, left[i, 1] * width, width, left_weights[i])
    turned, width = half.T.copy(), len(p)
    for j in range(len(right)):
        _add(whole, right[j, 0] * width, turned, right[j, 1] * width, width, right_weights[j])
    y += whole.T


@_compile
def _solve(graphs, a, b, tolerance, limit):
    """As `cpu_kernels._solve` for the CSR layout. It keeps all edge kernel values, however many."""
    (left, left_weights), (right, right_weights) = _arcs(graphs, a), _arcs(graphs, b)
    alike = np.empty((len(left) if graphs.edge_features.shape[1] else 0, len(right)))
    for i in range(len(alike)):
        for j in range(len(right)):
            ends = left[i, 2], left[i, 3], right[j, 2], right[j, 3]
            alike[i, j] = _alike(graphs.edge_features, graphs.edge_mismatch, *ends)
            alike[i, j] *= left_weights[i] * right_weights[j]
    first_a, first_b = graphs.first_block[a], graphs.first_block[b]
    shape = LANES * (graphs.first_block[a + 1] - first_a), LANES * (graphs.first_block[b + 1] - first_b)
    size = shape[0] * shape[1]
    root, unit, r, scaled = np.empty(size), np.empty(size), np.empty(size), np.empty(size)
    for i in range(shape[0]):
        for j in range(shape[1]):
            ends = first_a + i // LANES, i % LANES, first_b + j // LANES, j % LANES
            degrees, k = graphs.root_degree[ends[:2]] * graphs.root_degree[ends[2:]], uint64(i * shape[1] + j)
            root[k] = math.sqrt(_alike(graphs.node_features, graphs.node_mismatch, *ends))
            unit[k], r[k] = root[k] / degrees if degrees else root[k], root[k] * degrees
    x, p, y = np.zeros(size), np.zeros(size), np.zeros(size)
    alpha, previous, goal = 0.0, np.inf, 0.0
    for iteration in range(limit + 1):
        squares = errors = total = curvature = 0.0
        for k in range(size):
            x[k] += alpha * p[k] * unit[k]
            r[k] -= alpha * y[k]
            squares, errors, total = squares + r[k] ** 2, errors + (r[k] * unit[k]) ** 2, total + x[k]
        if iteration == 0:
            goal = tolerance**2 * errors
        if errors <= goal:
            return total
        beta, previous = squares / previous, squares
        for k in range(size):
            p[k] = r[k] + beta * p[k]
            scaled[k], y[k] = p[k] * root[k], 0
        _walk(left, left_weights, right, right_weights, alike, scaled.reshape(shape), y.reshape(shape))
        for k in range(size):
            y[k] = p[k] - y[k] * root[k]
            curvature += y[k] * p[k]
        alpha = previous / curvature
    return np.nan


@_compile
def solve_pairs(graphs, pairs, tolerance, limit, scratch, out):
    for k in range(len(pairs)):
        out[k] = _solve(graphs, pairs[k, 0], pairs[k, 1], tolerance, limit)

"""The fused layers' CPU loops. They are serial, so every run adds in the same order."""

from typing import NamedTuple

import numpy as np

from laplacer.jit import kernel, step
from laplacer.simd import exp, full, load, store, total

LANES = 8


class Segments(NamedTuple):
    """The fields of the same names in `HeteroIndex`."""

    segment_start: np.ndarray
    segment_node: np.ndarray
    segment_relation: np.ndarray
    edge_slot: np.ndarray
    edge_row: np.ndarray


class Operands(NamedTuple):
    """What attention reads. An edge's score is a sum of three dot products, one with each vector."""

    x: np.ndarray  # (nodes, in)
    messages: np.ndarray  # (slots, heads * channels)
    edge_attr: np.ndarray  # (edges, edge_dim)
    source_vector: np.ndarray  # (relations, heads, channels), with the message
    target_vector: np.ndarray  # (relations, heads, in), with the receiver's x
    edge_vector: np.ndarray  # (relations, heads, edge_dim), with edge_attr


@step
def _dot(a: np.ndarray, i: int, b: np.ndarray, j: int, count: int) -> float:
    """The dot product of `count` elements from the flat offsets i and j."""
    sums, rest, k = full(a, 0, LANES), full(a, 0, 1), 0
    while k + LANES <= count:
        sums += load(a, i + k, LANES) * load(b, j + k, LANES)
        k += LANES
    while k < count:
        rest += load(a, i + k, 1) * load(b, j + k, 1)
        k += 1
    return total(rest) + total(sums) if count >= LANES else total(rest)


@step
def _add(a: np.ndarray, i: int, b: np.ndarray, j: int, count: int, scale: float) -> None:
    """a += scale * b, for `count` elements from the flat offsets i and j."""
    k = 0
    while k + LANES <= count:
        store(a, i + k, load(a, i + k, LANES) + load(b, j + k, LANES) * scale)
        k += LANES
    while k < count:
        store(a, i + k, load(a, i + k, 1) + load(b, j + k, 1) * scale)
        k += 1


@kernel
def add_rows(
    out: np.ndarray, target: np.ndarray, x: np.ndarray, source: np.ndarray, weights: np.ndarray
) -> None:
    """out[target[e]] += weights[e] * x[source[e]], for each e."""
    width = x.shape[1]
    for e in range(len(source)):
        _add(out, target[e] * width, x, source[e] * width, width, weights[e])


@kernel
def score(index: Segments, operands: Operands, slope: float, scores: np.ndarray, slopes: np.ndarray) -> None:
    """Each edge's leaky score less its segment's best, and the slope taken. A lone edge needs neither."""
    x, messages, edge_attr, source_vector, target_vector, edge_vector = operands
    heads, channels, width, edge_dim = *source_vector.shape[1:], x.shape[1], edge_attr.shape[1]
    for s in range(len(index.segment_node)):
        start, stop = index.segment_start[s], index.segment_start[s + 1]
        for h in range(heads if stop - start > 1 else 0):
            head = index.segment_relation[s] * heads + h
            base, best = _dot(x, index.segment_node[s] * width, target_vector, head * width, width), -np.inf
            for e in range(start, stop):
                value = base + _dot(
                    edge_attr, index.edge_row[e] * edge_dim, edge_vector, head * edge_dim, edge_dim
                )
                sent = (index.edge_slot[e] * heads + h) * channels
                value += _dot(messages, sent, source_vector, head * channels, channels)
                slopes[e, h] = slope + (value > 0) * (1 - slope)  # a branch here would be a coin toss
                scores[e, h] = value * slopes[e, h]
                best = max(best, scores[e, h])
            for e in range(start, stop):
                scores[e, h] -= best


@kernel
def attend(index: Segments, messages: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Turn scores, padded to whole vectors, into each segment's softmax, and add its messages to `out`."""
    heads, width = weights.shape[1], out.shape[1]
    channels = width // heads
    for k in range(0, weights.size, LANES):
        store(weights, k, exp(load(weights, k, LANES)))
    for s in range(len(index.segment_node)):
        start, stop, into = index.segment_start[s], index.segment_start[s + 1], index.segment_node[s] * width
        if stop - start == 1:
            _add(out, into, messages, index.edge_slot[start] * width, width, 1)
            continue
        for h in range(heads):
            mass, at = weights[start, h], h * channels
            for e in range(start + 1, stop):
                mass += weights[e, h]
            for e in range(start, stop):
                weights[e, h] /= mass
                _add(out, into + at, messages, index.edge_slot[e] * width + at, channels, weights[e, h])


@kernel
def attend_backward(
    index: Segments,
    operands: Operands,
    weights: np.ndarray,
    slopes: np.ndarray,
    grad: np.ndarray,
    d_weights: np.ndarray,
    into: Operands,
) -> None:
    """Add the gradient of `score` and `attend` with respect to each operand to `into`."""
    x, messages, edge_attr, source_vector, target_vector, edge_vector = operands
    d_x, d_messages, d_edge_attr, d_source, d_target, d_edge = into
    heads, channels, width, edge_dim = *source_vector.shape[1:], x.shape[1], edge_attr.shape[1]
    for s in range(len(index.segment_node)):
        start, stop, node = index.segment_start[s], index.segment_start[s + 1], index.segment_node[s]
        if stop - start == 1:
            row = heads * channels
            _add(d_messages, index.edge_slot[start] * row, grad, node * row, row, 1)
            continue
        for h in range(heads):
            head, received = index.segment_relation[s] * heads + h, (node * heads + h) * channels
            mean = d_base = grad.dtype.type(0)
            for e in range(start, stop):
                d_weights[e] = _dot(
                    grad, received, messages, (index.edge_slot[e] * heads + h) * channels, channels
                )
                mean += weights[e, h] * d_weights[e]
            for e in range(start, stop):
                sent, row = (index.edge_slot[e] * heads + h) * channels, index.edge_row[e] * edge_dim
                d_score = weights[e, h] * (d_weights[e] - mean) * slopes[e, h]
                d_base += d_score
                _add(d_messages, sent, grad, received, channels, weights[e, h])
                _add(d_messages, sent, source_vector, head * channels, channels, d_score)
                _add(d_source, head * channels, messages, sent, channels, d_score)
                _add(d_edge, head * edge_dim, edge_attr, row, edge_dim, d_score)
                if d_edge_attr.size:
                    _add(d_edge_attr, row, edge_vector, head * edge_dim, edge_dim, d_score)
            _add(d_x, node * width, target_vector, head * width, width, d_base)
            _add(d_target, head * width, x, node * width, width, d_base)

"""The fused layers' CPU loops. They are serial, so every run adds in the same order."""

from typing import NamedTuple

import numba
import numpy as np

_compile = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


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


@_compile
def add_rows(
    out: np.ndarray, target: np.ndarray, x: np.ndarray, source: np.ndarray, weights: np.ndarray
) -> None:
    """out[target[e]] += weights[e] * x[source[e]], for each e."""
    for e in range(len(source)):
        into, row, weight = target[e], source[e], weights[e]
        for c in range(x.shape[1]):
            out[into, c] += weight * x[row, c]


@_compile
def attend(
    index: Segments,
    operands: Operands,
    slope: float,
    weights: np.ndarray,
    slopes: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each segment's messages to `out`, weighted by the softmax of their leaky scores."""
    x, messages, edge_attr, source_vector, target_vector, edge_vector = operands
    _, heads, channels = source_vector.shape
    zero = out.dtype.type(0)
    for s in range(len(index.segment_node)):
        start, stop = index.segment_start[s], index.segment_start[s + 1]
        node, r = index.segment_node[s], index.segment_relation[s]
        if stop - start == 1:  # the softmax of one score is 1
            slot = index.edge_slot[start]
            for c in range(out.shape[1]):
                out[node, c] += messages[slot, c]
            continue
        for h in range(heads):
            base, top, total = zero, out.dtype.type(-np.inf), zero
            for c in range(x.shape[1]):
                base += x[node, c] * target_vector[r, h, c]
            for e in range(start, stop):
                score, slot, row = base, index.edge_slot[e], index.edge_row[e]
                for c in range(channels):
                    score += messages[slot, h * channels + c] * source_vector[r, h, c]
                for c in range(edge_attr.shape[1]):
                    score += edge_attr[row, c] * edge_vector[r, h, c]
                slopes[e, h] = 1 if score > 0 else slope
                weights[e, h] = score * slopes[e, h]
                top = max(top, weights[e, h])
            for e in range(start, stop):
                weights[e, h] = np.exp(weights[e, h] - top)
                total += weights[e, h]
            for e in range(start, stop):
                weight, slot = weights[e, h] / total, index.edge_slot[e]
                weights[e, h] = weight
                for c in range(h * channels, (h + 1) * channels):
                    out[node, c] += weight * messages[slot, c]


@_compile
def attend_backward(
    index: Segments,
    operands: Operands,
    weights: np.ndarray,
    slopes: np.ndarray,
    grad: np.ndarray,
    into: Operands,
) -> None:
    """Add the gradient of `attend` with respect to each operand to `into`."""
    x, messages, edge_attr, source_vector, target_vector, edge_vector = operands
    d_x, d_messages, d_edge_attr, d_source, d_target, d_edge = into
    _, heads, channels = source_vector.shape
    zero = grad.dtype.type(0)
    d_weights = np.empty(len(weights), grad.dtype)
    for s in range(len(index.segment_node)):
        start, stop = index.segment_start[s], index.segment_start[s + 1]
        node, r = index.segment_node[s], index.segment_relation[s]
        if stop - start == 1:
            slot = index.edge_slot[start]
            for c in range(grad.shape[1]):
                d_messages[slot, c] += grad[node, c]
            continue
        for h in range(heads):
            mean, d_base = zero, zero
            for e in range(start, stop):
                d_weight, slot = zero, index.edge_slot[e]
                for c in range(h * channels, (h + 1) * channels):
                    d_weight += grad[node, c] * messages[slot, c]
                d_weights[e] = d_weight
                mean += weights[e, h] * d_weight
            for e in range(start, stop):
                weight, slot, row = weights[e, h], index.edge_slot[e], index.edge_row[e]
                d_score = weight * (d_weights[e] - mean) * slopes[e, h]
                d_base += d_score
                for c in range(channels):
                    k = h * channels + c
                    d_messages[slot, k] += weight * grad[node, k] + d_score * source_vector[r, h, c]
                    d_source[r, h, c] += d_score * messages[slot, k]
                for c in range(edge_attr.shape[1]):
                    d_edge_attr[row, c] += d_score * edge_vector[r, h, c]
                    d_edge[r, h, c] += d_score * edge_attr[row, c]
            for c in range(x.shape[1]):
                d_x[node, c] += d_base * target_vector[r, h, c]
                d_target[r, h, c] += d_base * x[node, c]

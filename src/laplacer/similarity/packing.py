"""Many graphs in one set of arrays, in the layout that the CPU and Triton solvers both read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from laplacer.similarity.reading import Arcs
from laplacer.similarity.reordering import TILE, tile_order


class Packed(NamedTuple):
    """Each graph's nodes are padded to *blocks* of 8. A *strip* holds one arc, or none, of each of them.

    As CSR, a block's k-th strip has the k-th arc of each row, and rows are sorted by length so that few
    places stay empty. As tiles, strips 8t to 8t + 7 are the columns of tile t. Empty places weigh 0.
    """

    tiled: bool
    first_block: np.ndarray  # (graphs + 1,)
    first_strip: np.ndarray  # (blocks + 1,)
    root_degree: np.ndarray  # (blocks, 8): √d, and 0 for padding
    row_length: np.ndarray  # (blocks, 8)
    node_features: np.ndarray  # (blocks, features, 8)
    node_mismatch: np.ndarray  # (labels,)
    column: np.ndarray  # (strips, 8), within the graph
    weight: np.ndarray  # (strips, 8): (1 - q) A[i, j] / √(d[i] d[j])
    edge_features: np.ndarray  # (strips, features, 8)
    edge_mismatch: np.ndarray  # (labels,)
    mask: np.ndarray  # (tiles,): bit 8j + i is set if row i has an arc in column j


def node_order(graph: Arcs, tiled: bool) -> np.ndarray:
    count = len(graph.node_features)
    if tiled:
        return tile_order(count, graph.row, graph.column)
    return np.argsort(-np.bincount(graph.row, minlength=count), kind="stable")


def pack(
    graphs: Sequence[Arcs],
    places: Sequence[np.ndarray],
    mismatches: tuple[list[float], list[float]],
    q: float,
    tiled: bool,
    dtype: np.dtype,
) -> Packed:
    """`places` gives each node's number in its graph; `mismatches` the labels' `h`, for nodes and edges."""
    first_block = np.cumsum([0] + [-(-len(place) // TILE) for place in places])
    blocks = int(first_block[-1])
    numbers = [TILE * first + place for first, place in zip(first_block, places, strict=False)]
    node = np.concatenate(numbers)
    row = np.concatenate([number[graph.row] for graph, number in zip(graphs, numbers, strict=True)])
    column = np.concatenate([place[graph.column] for graph, place in zip(graphs, places, strict=True)])
    roots, weights = zip(*map(_normalise, graphs), strict=True)
    length = np.bincount(row, minlength=TILE * blocks)
    strip, first_strip, mask = _tile_strips(row, column, blocks) if tiled else _row_strips(row, length)

    def spread(
        values: np.ndarray, group: np.ndarray, member: np.ndarray, count: int, kind: object
    ) -> np.ndarray:
        lanes = np.zeros((count, *values.shape[1:], TILE), kind)  # type: ignore[call-overload]
        lanes[group, ..., member % TILE] = values
        return lanes

    strips = int(first_strip[-1])
    node_features, node_mismatch = _varying([graph.node_features for graph in graphs], mismatches[0])
    edge_features, edge_mismatch = _varying([graph.features for graph in graphs], mismatches[1])
    if tiled:  # a strip is one column, empty places included
        leftmost = np.zeros(strips // TILE, np.int32)
        leftmost[strip // TILE] = column // TILE * TILE
        columns = np.repeat(leftmost[:, None] + np.arange(TILE, dtype=np.int32), TILE).reshape(-1, TILE)
    else:
        columns = spread(column, strip, row, strips, np.int32)
    return Packed(
        tiled=tiled,
        first_block=first_block,
        first_strip=first_strip,
        root_degree=spread(np.concatenate(roots), node // TILE, node, blocks, dtype),
        row_length=length.reshape(-1, TILE),
        node_features=spread(node_features, node // TILE, node, blocks, dtype),
        node_mismatch=node_mismatch.astype(dtype),
        column=columns,
        weight=spread((1 - q) * np.concatenate(weights), strip, row, strips, dtype),
        edge_features=spread(edge_features, strip, row, strips, dtype),
        edge_mismatch=edge_mismatch.astype(dtype),
        mask=mask,
    )


def _normalise(graph: Arcs) -> tuple[np.ndarray, np.ndarray]:
    """√d and A / √(d dᵀ). Scaling all of a graph's weights changes nothing, so the largest becomes 1."""
    weight = graph.weight / graph.weight.max(initial=0)
    degree = np.bincount(graph.row, weight, len(graph.node_features))
    root = np.sqrt(np.where(degree > 0, degree, 1))
    return root, weight / root[graph.row] / root[graph.column]


def _varying(parts: list[np.ndarray], mismatch: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """The features that vary, shifted so that the first row is 0, which keeps float32 precise."""
    features = np.concatenate(parts)
    features = features - features[:1]
    varies = features.any(axis=0)
    return features[:, varies], np.array(mismatch)[varies[: len(mismatch)]]


def _row_strips(row: np.ndarray, length: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    first_strip = np.append(0, np.cumsum(length.reshape(-1, TILE).max(axis=1)))
    rank = np.argsort(np.argsort(row, kind="stable")) - (np.cumsum(length) - length)[row]
    return first_strip[row // TILE] + rank, first_strip, np.zeros(0, np.int64)


def _tile_strips(
    row: np.ndarray, column: np.ndarray, blocks: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    keys, tile = np.unique(row // TILE * blocks + column // TILE, return_inverse=True)
    mask = np.zeros(len(keys), np.int64)
    np.bitwise_or.at(mask, tile, 1 << (column % TILE * TILE + row % TILE))
    first_strip = TILE * np.searchsorted(keys, np.arange(blocks + 1) * blocks)
    return TILE * tile + column % TILE, first_strip, mask

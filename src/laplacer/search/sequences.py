"""Ways to line up the groups, so that a stage is one run of them."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from laplacer.cost.compiled import kernel
from laplacer.cost.tables import Index, index
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, ints, positions


def program_sequence(graph: Graph) -> Ints:
    """Groups by their first forward op in the graph's own order."""
    return _by_first_op(graph.whole, graph.whole.order)


def sequences(graph: Graph, rng: np.random.Generator) -> Iterator[Ints]:
    """The program's order, then depth-first ones, which keep branches whole: two fixed, the rest random."""
    graph = graph.whole
    yield program_sequence(graph)
    if (ring := _around_tied_weight(graph)) is not None:
        yield ring
    key = positions(graph.order).astype(float)
    while True:
        yield _by_first_op(graph, _depth_first(graph, *graph.edges[::-1], key))
        yield _by_first_op(graph, _depth_first(graph, *graph.edges, key)[::-1])
        key = rng.random(graph.num_ops)


def _by_first_op(graph: Graph, order: Ints) -> Ints:
    groups = graph.group_of[order[np.argsort(graph.backward[order], kind="stable")]]
    return ints(np.argsort(np.unique(groups, return_index=True)[1]))


def _around_tied_weight(graph: Graph) -> Ints | None:
    """If a weight is used at both ends, as a tied embedding is, what follows its last use goes first."""
    forward = graph.order[~graph.backward[graph.order]]
    groups, place = graph.group_of[forward], np.arange(len(forward))
    first, last = np.full(graph.num_groups, len(forward)), np.full(graph.num_groups, -1)
    np.minimum.at(first, groups, place)
    np.maximum.at(last, groups, place)
    tied = graph.per_group(graph.state_bytes) * (last - first > len(forward) / 2)
    if not tied.any():
        return None
    return ints(np.argsort((first - last[tied.argmax()] - 1) % len(forward), kind="stable"))


def _depth_first(graph: Graph, parents: Ints, children: Ints, key: Floats) -> Ints:
    """Every op after its children. Roots, and each op's children, are visited by rising key."""
    count, by_key = graph.num_ops, np.argsort(key)
    rank = positions(by_key)
    roots = np.flatnonzero(np.bincount(rank[children], minlength=count) == 0)
    rows, columns = np.append(rank[parents], np.full(len(roots), count)), np.append(rank[children], roots)
    tree = csr_array((np.ones(len(rows), bool), (rows, columns)), shape=(count + 1, count + 1))
    order, stack = np.zeros((2, count + 1), np.uint32)
    _postorder(index(tree.indptr), index(tree.indices), index(tree.indptr), stack, order)
    return ints(by_key[order[:-1]])


@kernel
def _postorder(start: Index, children: Index, cursor: Index, stack: Index, order: Index) -> None:
    """Walk an acyclic graph from its last node. A finished node's cursor is past the end of its row."""
    stack[0], height, listed = len(order) - 1, 1, 0
    while height:
        node = stack[height - 1]
        if cursor[node] < start[node + 1]:
            child = children[cursor[node]]
            if cursor[child] <= start[child + 1]:
                stack[height] = child
                height += 1
        else:
            order[listed] = node
            listed, height = listed + 1, height - 1
        cursor[node] += 1

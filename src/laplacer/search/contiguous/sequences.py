"""Ways to line up the groups, so that a stage is one run of them."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array

from laplacer.cost.bounds import longest_paths
from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, Tables, index
from laplacer.jit import kernel
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, ints, positions

_FARTHEST_NEIGHBOUR = 6
_LONGEST_FEEDER = 4  # ops, as in weight, read, cast, transpose


def program_sequence(evaluator: Evaluator) -> Ints:
    """Groups by their first forward op in the graph's own order."""
    return _by_first_op(evaluator, evaluator.graph.whole.order)


def sequences(evaluator: Evaluator, rng: np.random.Generator) -> Iterator[Ints]:
    """The program's order; then, ever anew, two that keep branches whole and one that interleaves them."""
    graph = evaluator.graph.whole
    yield program_sequence(evaluator)
    if (ring := _around_tied_weight(evaluator)) is not None:
        yield ring
    key = positions(graph.order).astype(float)
    while True:
        yield _by_first_op(evaluator, _depth_first(graph, *graph.edges[::-1], key))
        yield _by_first_op(evaluator, _depth_first(graph, *graph.edges, key)[::-1])
        key, remaining = rng.random(graph.num_ops), np.zeros(graph.num_ops)
        longest_paths(evaluator.tables, index(graph.order), key**4, np.zeros(graph.num_tensors), remaining)
        yield _by_first_op(evaluator, graph.order[np.argsort(-remaining[graph.order], kind="stable")])


def _by_first_op(evaluator: Evaluator, order: Ints) -> Ints:
    """A group without a forward op goes beside the group with which it exchanges its largest tensor."""
    graph, place = evaluator.graph.whole, _places(evaluator, order)
    key = np.full(graph.num_groups, np.inf)
    np.minimum.at(key, graph.group_of[~graph.backward], place[~graph.backward])
    if np.isinf(key).any():
        ends = graph.group_of[np.array(graph.edges)][:, np.argsort(-graph.tensor_bytes[graph.read_tensor])]
        groups, neighbours = ends.T.ravel(), ends[::-1].T.ravel()
        for _ in range(_FARTHEST_NEIGHBOUR):
            usable = np.flatnonzero(np.isinf(key[groups]) & np.isfinite(key[neighbours]))
            adrift, first = np.unique(groups[usable], return_index=True)
            key[adrift] = key[neighbours[usable[first]]]
    return ints(np.lexsort((np.unique(graph.group_of[order], return_index=True)[1], key)))


def _places(evaluator: Evaluator, order: Ints) -> Index:
    place = np.zeros(len(order), np.uint32)
    _delay_feeders(evaluator.tables, index(order), np.zeros_like(place), place)
    return place


@kernel
def _delay_feeders(tables: Tables, order: Index, length: Index, place: Index) -> None:
    """Each op's place in the order. A short chain from nothing, like a weight, takes its reader's."""
    for here, op in enumerate(order):
        first, end = tables.input_start[op], tables.input_start[op + 1]
        place[op], length[op] = here, 1 if first == end else _LONGEST_FEEDER + 1
        if first + 1 == end:
            length[op] = length[tables.producer[tables.inputs[first]]] + 1
    for here in range(len(order) - 1, -1, -1):
        op, soonest = order[here], len(order)
        for output in range(tables.output_start[op], tables.output_start[op + 1]):
            tensor = tables.outputs[output]
            for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                soonest = min(soonest, place[tables.readers[read]])
        if length[op] <= _LONGEST_FEEDER and soonest < len(order):
            place[op] = soonest


def _around_tied_weight(evaluator: Evaluator) -> Ints | None:
    """If a weight is used at both ends, as a tied embedding is, what follows its last use goes first."""
    graph, sequence = evaluator.graph.whole, program_sequence(evaluator)
    place, forward = _places(evaluator, graph.order), ~graph.backward
    first, last = np.full(graph.num_groups, graph.num_ops), np.zeros(graph.num_groups, np.int64)
    np.minimum.at(first, graph.group_of[forward], place[forward])
    np.maximum.at(last, graph.group_of[forward], place[forward])
    tied = evaluator.tables.state * (last - first > forward.sum() / 2)
    if not tied.any():
        return None
    after = np.flatnonzero((first[sequence] > last[tied.argmax()]) & (first[sequence] < graph.num_ops))
    return ints(np.roll(sequence, -after[0])) if len(after) else None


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

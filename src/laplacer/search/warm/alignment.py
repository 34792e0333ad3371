"""Which op of a solved graph stands for each op of a new one."""

import re

import numpy as np

from laplacer.problem import Graph
from laplacer.problem.arrays import Ints, floats, ints, positions
from laplacer.search.warm.sketch import Sketch
from laplacer.search.warm.viterbi import Row, align
from laplacer.similarity import placement_kernel
from laplacer.similarity.groups import nominal_seconds

_MOST_CELLS = 20_000_000  # past this, a group is compared only with those at about its own position
_NUMBER = re.compile(r"\d+")


def same_wiring(graph: Graph, old: Graph) -> bool:
    """True after a change of batch size, dtype or times."""
    return graph.op_names == old.op_names and np.array_equal(graph.edges, old.edges)


def counterparts(graph: Graph, ours: Sketch, old: Graph, theirs: Sketch) -> Ints:
    """For each op of `graph`, one of `old`: in the matching group, the op of the same rank."""
    if same_wiring(graph, old):
        return ints(np.arange(graph.num_ops))
    kinds: dict[tuple[str, str], int] = {}
    (ops, starts), (old_ops, old_starts) = _by_group(graph), _by_group(old)
    row, old_row = (
        _row(graph, ours, ops[starts[:-1]], kinds),
        _row(old, theirs, old_ops[old_starts[:-1]], kinds),
    )
    likeness = floats(placement_kernel(n_jobs=1).nodal(ours.nodes, theirs.nodes))
    width = min(len(old_row.kind), max(16, _MOST_CELLS // len(row.kind)))
    match = np.repeat(align(row, old_row, likeness, width), np.diff(starts))
    rank = np.arange(graph.num_ops) - np.repeat(starts[:-1], np.diff(starts))
    return ints(old_ops[np.minimum(old_starts[match] + rank, old_starts[match + 1] - 1)][positions(ops)])


def _by_group(graph: Graph) -> tuple[Ints, Ints]:
    """The ops group by group, both in topological order, and where each group starts."""
    group = graph.group_of[graph.order]
    began = np.unique(group, return_index=True)[1][group]
    return graph.order[np.argsort(began, kind="stable")], ints(
        np.r_[0, np.unique(began, return_counts=True)[1].cumsum()]
    )


def _row(graph: Graph, sketch: Sketch, first_ops: Ints, kinds: dict[tuple[str, str], int]) -> Row:
    """A group's kind is its first op's type and module, less the numbers that count repeated layers."""
    names = ((graph.op_types[op], _NUMBER.sub("", graph.modules[op])) for op in first_ops.tolist())
    work = graph.per_group(nominal_seconds(graph))[graph.group_of[first_ops]]
    return Row(
        ints([kinds.setdefault(name, len(kinds)) for name in names]),
        floats(np.log2(1 + work / (work.mean() or 1))),
        ints(sketch.node_of[first_ops]),
    )

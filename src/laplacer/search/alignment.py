"""Which op of a solved graph stands for each op of a new one."""

import re
from typing import NamedTuple

import numpy as np

from laplacer.cost.compiled import kernel
from laplacer.problem import Graph
from laplacer.problem.arrays import Bools, Floats, Ints, floats, ints, positions
from laplacer.search.sketch import Sketch
from laplacer.similarity import placement_kernel
from laplacer.similarity.groups import nominal_seconds

# Costs, where a group of another kind costs 1.
JUMP, DRIFT, CONTEXT = 3.0, 2.0, 0.1
_MOST_CELLS = 20_000_000  # past this, a group is compared only with those at about its own position
_NUMBER = re.compile(r"\d+")


class Row(NamedTuple):
    """A graph's groups, in the order in which they start."""

    kind: Ints
    work: Floats  # log2(1 + time / mean)
    node: Ints  # in the sketch


class _Trellis(NamedTuple):
    jumped: Bools  # (new groups, width)
    first: Ints  # the old group at which each new group's band begins
    cost: Floats  # (2, width) of paths that end at this group and at the one before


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


def align(new: Row, old: Row, likeness: Floats, width: int) -> Ints:
    """The cheapest match for all groups together, by Viterbi's algorithm.

    A pair pays for differing in kind, work and relative position, and for unlike sketch nodes. A match
    that does not follow the one before it pays `JUMP`. So an added layer copies a whole old one, and
    added layers are spread along the graph, which keeps a pipeline's stages in proportion.
    """
    jumped, first = np.empty((len(new.kind), width), bool), np.zeros(len(new.kind), np.int32)
    match = np.empty_like(first)
    _viterbi(new, old, likeness, _Trellis(jumped, first, np.zeros((2, width))), match)
    return match


@kernel
def _viterbi(new: Row, old: Row, likeness: Floats, trellis: _Trellis, match: Ints) -> None:
    """Forwards, `match` gets each group's cheapest end of a path; backwards, the path itself."""
    (jumped, first, cost), count, old_count = trellis, len(new.kind), len(old.kind)
    width, jump = cost.shape[1], 0.0
    for i in range(count):
        here, least = (i + 0.5) / count, np.inf
        first[i] = min(max(int(here * old_count) - width // 2, 0), old_count - width)
        for slot in range(width):
            j = first[i] + slot
            previous = j - 1 - first[i - 1] if i else -1
            follow = cost[1 - i % 2, previous] if 0 <= previous < width else np.inf
            jumped[i, slot] = jump < follow
            total = cost[i % 2, slot] = (
                min(jump, follow)
                + (new.kind[i] != old.kind[j])
                + min(abs(new.work[i] - old.work[j]), 1.0)
                + DRIFT * abs(here - (j + 0.5) / old_count)
                + CONTEXT * (1 - likeness[new.node[i], old.node[j]])
            )
            if total < least:
                least, match[i] = total, j
        jump = least + JUMP
    for i in range(count - 1, 0, -1):
        if not jumped[i, match[i] - first[i]]:
            match[i - 1] = match[i] - 1

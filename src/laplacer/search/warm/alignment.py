"""Which op of a solved graph stands for each op of a new one."""

import re
from collections import defaultdict

import numpy as np

from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, floats, ints, positions
from laplacer.search.warm.sketch import Sketch
from laplacer.search.warm.viterbi import Row, align
from laplacer.similarity import placement_kernel
from laplacer.similarity.groups import nominal_seconds

_MOST_CELLS = 20_000_000  # past this, a group is compared only with those at about its own position
_LAYER = re.compile(r"((?:[^.]*\.)*?)\d+(?=\.|$)")  # up to the first part that is a number: `decoder.h.3`
_NUMBER = re.compile(r"\d+")


class Lineup:
    """A graph's groups in the order in which they start, each with its ops in topological order."""

    def __init__(self, graph: Graph, sketch: Sketch) -> None:
        group = graph.group_of[graph.order]
        began = np.unique(group, return_index=True)[1][group]
        self.graph, self.sketch, self.ops = graph, sketch, graph.order[np.argsort(began, kind="stable")]
        self.starts = ints(np.r_[0, np.unique(began, return_counts=True)[1].cumsum()])
        self.first_ops = self.ops[self.starts[:-1]]
        self.groups: Ints = graph.group_of[self.first_ops]
        self.work: Floats = graph.per_group(nominal_seconds(graph))[self.groups]
        self.modules = [graph.modules[op] for op in self.first_ops.tolist()]
        self.layers: list[str] = []  # each group's numbered layer, or ""
        self.stacks = defaultdict[str, dict[str, None]](dict)  # the layers under each parent module, in order
        for found in map(_LAYER.match, self.modules):
            self.layers.append(found[0] if found else "")
            if found:
                self.stacks[found[1]][found[0]] = None

    def row(self, kinds: dict[tuple[str, ...], int], renamed: dict[str, str]) -> Row:
        """A group's kind is its first op's type, its layer, and its module less the numbers."""
        names = (
            (self.graph.op_types[op], renamed.get(layer, layer), _NUMBER.sub("", module))
            for op, layer, module in zip(self.first_ops.tolist(), self.layers, self.modules, strict=True)
        )
        return Row(
            ints([kinds.setdefault(name, len(kinds)) for name in names]),
            floats(np.log2(1 + self.work / (self.work.mean() or 1))),
            ints(self.sketch.node_of[self.first_ops]),
        )


def same_wiring(graph: Graph, old: Graph) -> bool:
    """True after a change of batch size, dtype or times."""
    return graph.op_names == old.op_names and np.array_equal(graph.edges, old.edges)


def counterparts(new: Lineup, old: Lineup) -> Ints:
    """For each new op, an old one: in the matching group, the op of the same rank."""
    if same_wiring(new.graph, old.graph):
        return ints(np.arange(new.graph.num_ops))
    kinds: dict[tuple[str, ...], int] = {}
    rows = new.row(kinds, _copied_layers(new, old)), old.row(kinds, {})
    likeness = floats(placement_kernel(n_jobs=1).nodal(new.sketch.nodes, old.sketch.nodes))
    width, sizes = min(len(old.groups), max(16, _MOST_CELLS // len(new.groups))), np.diff(new.starts)
    match = np.repeat(align(*rows, likeness, width), sizes)
    rank = np.arange(len(match)) - np.repeat(new.starts[:-1], sizes)
    return ints(old.ops[np.minimum(old.starts[match] + rank, old.starts[match + 1] - 1)][positions(new.ops)])


def _copied_layers(new: Lineup, old: Lineup) -> dict[str, str]:
    """The old layer at the same depth of the same stack. A recurrent layer then copies one at every step."""
    return {
        layer: before[int((depth + 0.5) / len(layers) * len(before))]
        for stack, layers in new.stacks.items()
        if (before := list(old.stacks.get(stack, ())))
        for depth, layer in enumerate(layers)
    }


def at_equal_work(new: Lineup, old: Lineup) -> Ints:
    """For each new group, the old one with the same share of all work before it."""
    work, old_work = new.work + 1e-12, old.work + 1e-12
    middles = (work.cumsum() - work / 2) / work.sum()
    match = np.searchsorted(old_work.cumsum()[:-1] / old_work.sum(), middles)
    return ints(old.groups[match][positions(new.groups)])

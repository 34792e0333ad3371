"""Cutting a model at its modules, so that a plan can run without laplacer.

Libraries move a module's arguments to its device, and nothing else. So a block, a module that is
kept whole, has one device, and the code between blocks runs wherever its inputs already are.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from laplacer.problem.arrays import Floats, Ints, by_row, ints
from laplacer.problem.graph import Graph

_SLIGHT = 0.01  # a block with less than this share of the mean one's work and state joins the one before


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _prefixes(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)] if path else []


class Blocks:
    """A graph's blocks. `of_op` names each op's, or is "" for code between blocks."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph = graph.whole
        self.forward: list[int] = graph.order[~graph.backward[graph.order]].tolist()
        self._opened = _opened_modules(Counter(graph.modules[op] for op in self.forward))
        block_of = {module: self.around(module) for module in set(graph.modules)}
        self.of_op = [block_of[module] for module in graph.modules]
        # A stateless module that is called again, such as a shared ReLU, has no one place.
        holders = {
            self.of_op[op] for op in np.flatnonzero(graph.per_group(graph.state_bytes)[graph.group_of])
        }
        roaming = {block for block, count in Counter(self.calls()).items() if count > 1} - holders
        self.of_op = ["" if block in roaming else block for block in self.of_op]

    def around(self, path: str) -> str:
        """The block that holds this module or weight. A weight outside all blocks stands for itself."""
        return next((prefix for prefix in _prefixes(path) if prefix not in self._opened), "")

    def calls(self) -> list[str]:
        """The blocks in the order that the forward pass enters them."""
        run = (self.of_op[op] for op in self.forward if self.graph.op_types[op] != "resident")
        return [block for block, _ in groupby(run) if block]

    def members(self) -> Iterator[tuple[str, int]]:
        """Each block with each op that must be on its device: its own, and those that hold its state."""
        yield from ((self.of_op[op], op) for op in self.forward if self.of_op[op])
        for name, holder in self.graph.info.get("state", {}).items():
            yield self.around(name), self.graph.index_of(holder)

    def merged(self) -> Graph:
        """The graph with one group for each set of blocks that must share a device."""
        graph, anchor = self.graph, dict[str, int]()
        pairs = [(anchor.setdefault(block, op), op) for block, op in self.members()]
        pairs += [*self._between_blocks(next(iter(anchor.values()), 0)), *self._slight_blocks(anchor)]
        ends = graph.group_of[ints(pairs).reshape(-1, 2).T]
        joined = coo_matrix((np.ones(ends.shape[1]), tuple(ends)), shape=(graph.num_groups,) * 2)
        return graph.merge_groups(connected_components(joined, directed=False)[1])

    def _between_blocks(self, first: int) -> Iterator[tuple[int, int]]:
        """Pairs of ops that must share a device because of the code between blocks.

        An op outside the blocks joins all that it reads from them. The model's inputs join the op `first`.
        """
        graph = self.graph
        producers, readers = (ends[graph.tensor_bytes[graph.read_tensor] > 0] for ends in graph.edges)
        starts, sources = (array.tolist() for array in by_row(readers, producers, graph.num_ops))
        has_state = graph.per_group(graph.state_bytes)[graph.group_of] > 0
        placed = [bool(block) for block in self.of_op] | has_state
        has_forward = graph.per_group(~graph.backward)[graph.group_of] > 0
        for op in graph.order.tolist():
            inputs = sources[starts[op] : starts[op + 1]]
            if not has_forward[op]:  # such as a sum of gradients
                yield op, inputs[-1] if inputs else first
            elif not (graph.backward[op] or self.of_op[op]):
                from_blocks = [source for source in inputs if placed[source]]
                placed[op] |= bool(from_blocks)
                yield from ((op, other) for other in (from_blocks if placed[op] else [first]))

    def _slight_blocks(self, anchor: dict[str, int]) -> Iterator[tuple[int, int]]:
        """Join each tiny block, such as a norm, to the one before. On its own it would only add a stage."""
        graph, called = self.graph, list(dict.fromkeys(self.calls()))
        number = {block: row for row, block in enumerate(called, 1)}
        rows: Ints = ints([number.get(block, 0) for block in self.of_op])

        def is_slight(amounts: Floats) -> np.ndarray:
            totals = np.bincount(rows, amounts)[1:]
            return totals * len(called) <= _SLIGHT * totals.sum()

        slight = (
            is_slight(np.nan_to_num(graph.seconds)) & is_slight(graph.flops) & is_slight(graph.state_bytes)
        )
        for row in np.flatnonzero(slight[1:]).tolist():
            yield anchor[called[row]], anchor[called[row + 1]]


def _opened_modules(own_ops: Counter[str]) -> set[str]:
    """Modules whose children are placed apart: lists of layers, what holds them, and any over half the model.

    A list's entry, such as `layers.3`, stays whole unless it is itself nothing but a list.
    """
    children, size = defaultdict[str, set[str]](set), Counter[str]()
    for module, count in own_ops.items():
        for prefix in _prefixes(module):
            children[_parent(prefix)].add(prefix)
            size[prefix] += count

    def is_entry(module: str) -> bool:
        return module.rpartition(".")[2].isdigit()

    lists = {module for module, below in children.items() if all(map(is_entry, below))}
    holders = {prefix for module in lists for prefix in _prefixes(module)}
    return {
        module
        for module in children
        if (module in lists and not own_ops[module])
        or (not is_entry(module) and (module in holders or 2 * size[module] > own_ops.total()))
    }

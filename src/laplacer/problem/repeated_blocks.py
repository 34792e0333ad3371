"""Finding the blocks of a graph that are copies of each other, such as a transformer's layers.

Candidates come from the module names, or else from periods in the forward pass. Either way, two blocks count
as copies only if their ops, sizes and wiring agree.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from laplacer.problem.arrays import Ints, by_row, ints, positions
from laplacer.problem.graph_data import AMOUNT_COLUMNS, FLAG_COLUMNS, GraphData

_FEWEST_FORWARD_OPS = 2  # in a block
# These two keep the time linear in the number of ops.
_DEEPEST_MODULE = 12
_PERIODS_TRIED = 16


class RepeatedBlock(NamedTuple):
    """`ops[c, i]` is op `i` of copy `c`. A copy has its forward and backward ops, in the graph's order."""

    ops: Ints
    modules: tuple[str, ...]  # each copy's, or "" if it is no module


class _Candidate(NamedTuple):
    ops: list[int]
    module: str = ""


def find_repeated_blocks(graph: GraphData) -> tuple[RepeatedBlock, ...]:
    """No op is in two blocks. The block whose copies hold the most ops comes first."""
    matcher = _Matcher(graph)
    found = matcher.copies_among(_modules(graph, matcher.labels))
    if 2 * _ops_in(found) < graph.num_ops:
        found = max(found, matcher.copies_among(_periods(graph, matcher.labels)), key=_ops_in)
    return tuple(sorted(found, key=lambda block: -block.ops.size))


def _ops_in(blocks: list[RepeatedBlock]) -> int:
    return sum(block.ops.size for block in blocks)


class _Matcher:
    """Ops with equal `labels` do the same work, hold as much state, and make tensors of the same sizes."""

    def __init__(self, graph: GraphData) -> None:
        self._backward, self._bytes = graph.backward.tolist(), graph.tensor_bytes.tolist()
        self._reads = _lists(graph.read_op, graph.read_tensor, graph.num_ops)
        self._outputs = _lists(graph.tensor_producer, np.arange(graph.num_tensors), graph.num_ops)
        columns = [getattr(graph, name).tolist() for name in ("sizes_of", *AMOUNT_COLUMNS, *FLAG_COLUMNS)]
        # Measured times are noisy, so they count only for an op of no type, which has little else to go by.
        untyped = np.array([not op_type for op_type in graph.op_types])
        times = (graph.seconds, *graph.kind_seconds.values())
        columns += [np.where(untyped, np.nan_to_num(seconds), 0).tolist() for seconds in times]
        columns.append([tuple(self._bytes[tensor] for tensor in tensors) for tensors in self._outputs])
        numbers: dict[Hashable, int] = {}
        rows = zip(graph.op_types, *columns, strict=True)
        self.labels = [numbers.setdefault(row, len(numbers)) for row in rows]

    def copies_among(self, families: Iterable[list[_Candidate]]) -> list[RepeatedBlock]:
        """Find the copies within each family of candidates. An op that is in several goes to the first."""
        found, taken = [], set[int]()
        for family in families:
            copies = defaultdict[Hashable, list[_Candidate]](list)
            for block in family:
                forward_ops = sum(not self._backward[op] for op in block.ops)
                if forward_ops >= _FEWEST_FORWARD_OPS and taken.isdisjoint(block.ops):
                    copies[self._structure(block.ops)].append(block)
            for equal in copies.values():
                if len(equal) > 1:
                    ops = ints([block.ops for block in equal])
                    ops.flags.writeable = False
                    found.append(RepeatedBlock(ops, tuple(block.module for block in equal)))
                    taken.update(ops.ravel().tolist())
        return found

    def _structure(self, ops: list[int]) -> Hashable:
        """A key that is equal for copies: the ops' labels, and which of them read each tensor.

        A tensor from outside the block is described by its size alone.
        """
        readers = defaultdict[int, list[int]](list)
        for place, op in enumerate(ops):
            for tensor in self._reads[op]:
                readers[tensor].append(place)
        inside = tuple(tuple(readers.pop(tensor, ())) for op in ops for tensor in self._outputs[op])
        outside = sorted((self._bytes[tensor], *places) for tensor, places in readers.items())
        return tuple(self.labels[op] for op in ops), inside, tuple(outside)


def _lists(rows: Ints, values: np.ndarray, num_rows: int) -> list[list[int]]:
    starts, items = (array.tolist() for array in by_row(rows, values, num_rows))
    return [items[starts[row] : starts[row + 1]] for row in range(num_rows)]


def _path_to(module: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for the last of these."""
    parts = module.split(".", _DEEPEST_MODULE)[:_DEEPEST_MODULE] if module else []
    return list(accumulate(parts, "{}.{}".format))


def _paths_of_ops(graph: GraphData) -> list[list[str]]:
    """The modules that hold each op.

    A trace names a sum of gradients after the module whose output was read twice. That depends on the next
    module, and would set the last layer apart. So a sum counts only in modules that also made its last term.
    """
    of_module = {module: _path_to(module) for module in set(graph.modules)}
    paths, order = [of_module[module] for module in graph.modules], graph.order.tolist()
    (producers, readers), last_term = graph.edges, np.full(graph.num_ops, -1)
    np.maximum.at(last_term, readers, positions(graph.order)[producers])
    for op in graph.order[(graph.backward & (last_term >= 0))[graph.order]].tolist():
        if graph.op_types[op] == "add":
            paths[op] = [module for module in paths[op] if module in paths[order[last_term[op]]]]
    return paths


def _modules(graph: GraphData, labels: list[int]) -> list[list[_Candidate]]:
    """Modules with equal labels, the largest first."""
    paths, ops_of = _paths_of_ops(graph), defaultdict[str, list[int]](list)
    for op in graph.order.tolist():
        for module in paths[op]:
            ops_of[module].append(op)
    families = defaultdict[tuple[int, ...], list[_Candidate]](list)
    for module, ops in ops_of.items():
        if len(ops) != len(ops_of.get(module.rpartition(".")[0], ())):  # else its parent stands for it
            families[tuple(labels[op] for op in ops)].append(_Candidate(ops, module))
    # Of two equal towers, the layers are the blocks. So leave out what is mostly a list of equal entries.
    listed = Counter[str]()
    for family in families.values():
        entries = Counter(block.module.rpartition(".")[0] for block in family if _is_list_entry(block.module))
        for parent, count in entries.items():
            for module in _path_to(parent) if count > 1 else ():
                listed[module] += count * len(family[0].ops)
    return [
        [block for block in family if 2 * listed[block.module] <= len(key)]
        for key, family in sorted(families.items(), key=lambda item: -len(item[0]))
        if len(family) > 1
    ]


def _is_list_entry(module: str) -> bool:
    return module.rpartition(".")[2].isdigit()


def _periods(graph: GraphData, labels: list[int]) -> Iterator[list[_Candidate]]:
    """Stretches of the forward pass that follow each other with equal labels, each with its backward ops."""
    forward = graph.order[~graph.backward[graph.order]]
    sequence, place = ints(labels)[forward], np.full(graph.num_ops, -1)
    place[forward] = np.arange(len(forward))
    sources, targets = (place[ends] for ends in graph.edges)
    sources, targets = (ends[(sources >= 0) & (targets >= 0)] + 1 for ends in (sources, targets))
    cuts, passes = len(forward) + 1, _Passes(graph)
    reads_across = np.cumsum(np.bincount(sources, minlength=cuts) - np.bincount(targets, minlength=cuts))
    # The longest runs come first, and a multiple of a period comes after the period.
    for start, end, period in sorted(_runs(sequence), key=lambda run: (run[0] - run[1], run[2])):
        count, slack = divmod(end - start, period)
        # Where the blocks could start at several ops, take the one with the fewest reads across it.
        start += int(reads_across[start : start + slack + 1].argmin())
        stretches = forward[start : start + count * period].reshape(count, period).tolist()
        yield [_Candidate(passes.with_backward_ops(ops)) for ops in stretches]


class _Passes:
    """A backward op belongs with the forward ops of its group."""

    def __init__(self, graph: GraphData) -> None:
        self._group_of, self._place = graph.group_of.tolist(), positions(graph.order).tolist()
        self._forward_ops = graph.per_group(~graph.backward).tolist()
        backward = np.flatnonzero(graph.backward)
        self._backward_ops = _lists(graph.group_of[backward], backward, graph.num_groups)

    def with_backward_ops(self, forward: list[int]) -> list[int]:
        """A group that reaches beyond these ops, as that of a tied weight does, adds none."""
        counts = Counter(self._group_of[op] for op in forward)
        whole = (group for group, count in counts.items() if count == self._forward_ops[group])
        backward = (op for group in whole for op in self._backward_ops[group])
        return sorted([*forward, *backward], key=self._place.__getitem__)


def _runs(sequence: Ints) -> Iterator[tuple[int, int, int]]:
    """`(start, end, period)` of stretches that hold a period at least twice."""
    by_label = np.argsort(sequence, kind="stable")
    gaps = np.diff(by_label)[np.diff(sequence[by_label]) == 0]
    # A label that occurs once in a block recurs after one period, so such gaps add up to the run's length.
    spans = np.bincount(gaps, gaps)
    for gap in np.argsort(-spans, kind="stable")[:_PERIODS_TRIED].tolist():
        if spans[gap] and gap >= _FEWEST_FORWARD_OPS:
            matches = np.pad(sequence[gap:] == sequence[:-gap], 1)
            starts, ends = np.flatnonzero(np.diff(matches)).reshape(-1, 2).T
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
                if end - start >= gap:
                    yield start, end + gap, gap

"""Putting the blocks that a trace skipped into its graph, so that it equals the graph of a whole trace."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from laplacer.problem import Graph
from laplacer.problem.arrays import Ints, ints, number_by_first, positions
from laplacer.problem.graph_data import AMOUNT_COLUMNS, FLAG_COLUMNS
from laplacer.sources.tracing.program import RESIDENT

_OP_COLUMNS = (*AMOUNT_COLUMNS, *FLAG_COLUMNS, "seconds", "sizes_of", "mixes_samples")
_TENSOR_COLUMNS = ("tensor_bytes", "tensor_batch_dim")
_NO_BLOCK = -1


def with_skipped_blocks(graph: Graph, paths: Sequence[str]) -> Graph | None:
    """The graph with the skipped blocks filled in, or `None` if it is not certain what they hold.

    Of the blocks at `paths`, the first two and the last two ran.
    """
    gap = _Gap(graph, paths)
    if not (gap.has_twins() and gap.stands_alone()) or (order := gap.order()) is None:
        return None
    return gap.filled(order) if gap.is_wired_alike() else None


class _Gap:
    """The skipped blocks, and the two on either side of them: `before` and `after`.

    A row of `ops` or `tensors` is one block, from `before` to `after`. Those of the skipped blocks get new
    numbers, past the graph's own.
    """

    def __init__(self, graph: Graph, paths: Sequence[str]) -> None:
        self.graph, self.paths = graph, paths
        self.before, self.after, self.copies = 1, len(paths) - 2, len(paths) - 4
        number, depth = {path: block for block, path in enumerate(paths)}, paths[0].count(".") + 1
        self._block_at = lambda name: number.get(".".join(name.split(".")[:depth]), _NO_BLOCK)
        self.block_of = ints([self._block_at(module) for module in graph.modules])
        self.is_skipped = (self.block_of > self.before) & (self.block_of < self.after)
        own = ints(np.flatnonzero(self.block_of == self.before))
        twins = [graph.op_index.get(self._moved(graph.op_names[op], self.after), -1) for op in own]
        self.ops = self._with_copies(own, ints(twins), graph.num_ops)
        made_by = np.searchsorted(graph.tensor_producer, np.arange(graph.num_ops + 1))
        self._tensors_of = [
            [range(*made_by[op : op + 2]) for op in ops] for ops in (own, twins) if -1 not in twins
        ]

    def _moved(self, name: str, block: int) -> str:
        return self.paths[block] + name.removeprefix(self.paths[self.before])

    def _with_copies(self, first: Ints, last: Ints, start: int) -> Ints:
        added = start + np.arange(self.copies * len(first)).reshape(self.copies, len(first))
        return ints(np.vstack([first, added, last]))

    @property
    def tensors(self) -> Ints:
        first, last = (ints([tensor for made in own for tensor in made]) for own in self._tensors_of)
        return self._with_copies(first, last, self.graph.num_tensors)

    def has_twins(self) -> bool:
        """Whether the blocks on either side have equal ops, which make equal tensors."""
        graph, (own, *_, twins) = self.graph, self.ops
        if not self._tensors_of or not 0 < len(own) == (self.block_of == self.after).sum():
            return False
        if list(map(len, self._tensors_of[0])) != list(map(len, self._tensors_of[1])):
            return False
        pairs = [getattr(graph, name)[[own, twins]] for name in _OP_COLUMNS]
        pairs += [getattr(graph, name)[self.tensors[[0, -1]]] for name in _TENSOR_COLUMNS]
        pairs.append([number_by_first(graph.group_of[ops]) for ops in (own, twins)])
        return all(np.array_equal(first, second, equal_nan=True) for first, second in pairs)

    def stands_alone(self) -> bool:
        """Whether nothing else uses the state of `before` or of the skipped blocks."""
        graph, own = self.graph, self.ops[0]
        is_resident = np.array(graph.op_types) == RESIDENT
        state = graph.info["state"].items()
        holders = [
            graph.op_index[op] for name, op in state if self.before < self._block_at(name) < self.after
        ]
        in_own_groups = np.isin(graph.group_of, graph.group_of[own]).sum()
        is_unused = is_resident[self.is_skipped].all() and self.is_skipped[holders].all()
        return bool(is_unused and in_own_groups == len(own) and not is_resident[own].any())

    def _reads(self, maker: int, reader: int) -> tuple[Ints, Ints]:
        """The tensors that block `maker` makes and the ops of block `reader` that read them.

        Those of `before` and `after` are given as columns of `tensors` and `ops`. All others count as being
        in no block, and keep their numbers.
        """
        graph, sides = self.graph, np.isin(self.block_of, (self.before, self.after))
        block_of = np.where(sides, self.block_of, _NO_BLOCK)
        producers, readers = graph.edges
        chosen = (block_of[producers] == maker) & (block_of[readers] == reader)
        tensors, ops = np.arange(graph.num_tensors), np.arange(graph.num_ops)
        for columns, table in ((tensors, self.tensors), (ops, self.ops)):
            columns[table[[0, -1]]] = np.arange(table.shape[1])
        return ints(tensors[graph.read_tensor[chosen]]), ints(ops[readers[chosen]])

    def _read_pairs(self, maker: int, reader: int) -> set[tuple[int, int]]:
        return set(zip(*(column.tolist() for column in self._reads(maker, reader)), strict=True))

    def is_wired_alike(self) -> bool:
        """Whether both sides are wired alike inside, and only their neighbours read what they make."""
        graph, sides = self.graph, {self.before: 0, self.after: self.after + 1}
        makers, readers = (self.block_of[ends] for ends in graph.edges)
        if any(set(readers[makers == side]) - {*sides, neighbour} for side, neighbour in sides.items()):
            return False
        are_read = np.isin(self.tensors[0], graph.read_tensor).all()  # else the model returns one
        return bool(are_read) and self._read_pairs(*[self.before] * 2) == self._read_pairs(*[self.after] * 2)

    def order(self) -> Ints | None:
        """All ops, as a whole trace would list them.

        The last ops of one block and the first of the next may be mixed. So what repeats is the stretch that
        starts with the later block's first op, and is as long as a block.
        """
        graph, done, parts = self.graph, 0, list[Ints]()
        column_of = np.full(graph.num_ops, -1)
        column_of[self.ops[[0, -1]]] = np.arange(self.ops.shape[1])
        for is_backward in (False, True):
            columns = np.flatnonzero(graph.backward[self.ops[0]] == is_backward)
            if not len(columns):
                continue
            earlier, start = sorted(self.ops[[0, -1]][:, columns].min(axis=1))
            stretch = np.arange(start, min(start + len(columns), graph.num_ops))
            has_ops_between = not is_backward and (column_of[earlier:start] < 0).any()
            if has_ops_between or not np.array_equal(np.sort(column_of[stretch]), columns):
                return None
            rows = np.arange(self.copies + 1)[:: -1 if is_backward else 1, None]
            repeated = self.ops[rows + (self.block_of[stretch] == self.after), column_of[stretch]]
            parts += [ints(range(done, start)), repeated.ravel()]
            done = start + len(columns)
        order = ints(np.concatenate([*parts, ints(range(done, graph.num_ops))]))
        return ints(order[~np.isin(order, np.flatnonzero(self.is_skipped))])

    def _all_reads(self) -> tuple[Ints, Ints]:
        """The tensor and the op of every read in the filled graph."""
        graph, tensors, ops, before, after = self.graph, self.tensors, self.ops, self.before, self.after
        makers, readers = (self.block_of[ends] for ends in graph.edges)
        stays = (makers == readers) | ~(np.isin(makers, (before, after)) & np.isin(readers, (before, after)))
        reads = [(graph.read_tensor[stays], graph.read_op[stays])]
        skipped, earlier, later = slice(1, -1), slice(-1), slice(1, None)
        for ends, of_tensors, of_ops in (
            ((before, before), skipped, skipped),
            ((before, after), earlier, later),
            ((after, before), later, earlier),
        ):
            tensor, op = self._reads(*ends)
            reads.append((tensors[of_tensors, tensor].ravel(), ops[of_ops, op].ravel()))
        read_by_all = self._read_pairs(_NO_BLOCK, before) & self._read_pairs(_NO_BLOCK, after)  # as a mask is
        reads += [(np.full(self.copies, tensor), ops[skipped, op]) for tensor, op in read_by_all]
        all_tensors, all_ops = (ints(np.concatenate(column)) for column in zip(*reads, strict=True))
        return all_tensors, all_ops

    def filled(self, order: Ints) -> Graph:
        """The graph with all blocks, and with its ops in that order."""
        graph, own, tensors = self.graph, self.ops[0], self.tensors
        source = np.append(np.arange(graph.num_ops), np.tile(own, self.copies))[order]
        copy = np.append(np.zeros(graph.num_ops, int), np.arange(1, self.copies + 1).repeat(len(own)))[order]
        place = np.zeros(graph.num_ops + self.copies * len(own), int)
        place[order] = np.arange(len(order))
        made_by = np.searchsorted(own, graph.tensor_producer[tensors[0]])
        producers = place[np.append(graph.tensor_producer, self.ops[1:-1, made_by])]
        by_producer = ints(np.argsort(producers, kind="stable"))
        tensor_source = np.append(np.arange(graph.num_tensors), np.tile(tensors[0], self.copies))[by_producer]
        read_tensor, read_op = self._all_reads()

        def renamed(names: Sequence[str]) -> tuple[str, ...]:
            pairs = zip(source.tolist(), copy.tolist(), strict=True)
            return tuple(self._moved(names[op], self.before + k) if k else names[op] for op, k in pairs)

        return replace(
            graph,
            **{name: getattr(graph, name)[source] for name in _OP_COLUMNS},
            **{name: getattr(graph, name)[tensor_source] for name in _TENSOR_COLUMNS},
            op_names=renamed(graph.op_names),
            modules=renamed(graph.modules),
            op_types=tuple(graph.op_types[op] for op in source.tolist()),
            group_of=graph.group_of[source] + copy * graph.num_groups,
            tensor_producer=producers[by_producer],
            read_tensor=positions(by_producer)[read_tensor],
            read_op=place[read_op],
            info=self._info(),
        )

    def _info(self) -> dict[str, Any]:
        info, kinds = self.graph.info, [self.graph.op_types[op] for op in self.ops[0]]
        own = {name: op for name, op in info["state"].items() if self._block_at(name) == self.before}
        skipped = range(self.before + 1, self.after)
        state = {self._moved(name, k): self._moved(op, k) for k in skipped for name, op in own.items()}
        uncosted = {
            kind: n + self.copies * kinds.count(kind) for kind, n in info["ops_without_formula"].items()
        }
        return {**info, "state": info["state"] | state, "ops_without_formula": uncosted}

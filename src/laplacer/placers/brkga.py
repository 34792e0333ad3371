"""A biased random-key genetic algorithm over devices and order."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from laplacer.cost.compiled import kernel, over_rows
from laplacer.cost.model import CostModel
from laplacer.cost.tables import Index, Tables, index
from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.settings import Share
from laplacer.problem.arrays import Floats, floats
from laplacer.search import Search, penalized
from laplacer.search.event_heap import Heaps, new_heaps, pop, push

Keys = NDArray[np.float32]
_OPS_PER_GENERATION = 2_000_000


@dataclass(frozen=True, kw_only=True)
class Brkga(SearchPlacer):
    """The search of REGAL (Paliwal et al., ICLR 2020), with uniform keys in place of its learned ones.

    A chromosome has a key for each group's device and for each op's priority. A generation keeps the
    elite, adds random mutants, and fills up with children of one elite and one other parent.
    """

    name = "brkga"
    population: Annotated[int, Field(ge=4, le=100_000)] = 100
    elite: Annotated[float, Field(gt=0, le=0.5)] = 0.2
    mutants: Annotated[float, Field(ge=0, lt=0.5)] = 0.15
    bias: Share = 0.7  # the chance that a key comes from the elite parent

    def run(self, search: Search) -> None:
        decoder, rng = _Decoder(search.model), search.rng
        size = min(self.population, max(8, _OPS_PER_GENERATION // search.model.graph.num_ops))
        kept, fresh = max(1, int(self.elite * size)), int(self.mutants * size)
        born = size - kept - fresh
        keys = rng.random((size, decoder.length), np.float32)
        cost = penalized(*search.score(*decoder.decode(keys)))
        while not (search.exhausted or search.solved):
            ranking = np.argsort(cost, kind="stable")
            keys, cost = keys[ranking], cost[ranking]
            good, other = keys[rng.integers(kept, size=born)], keys[rng.integers(kept, size, size=born)]
            keys[kept : kept + born] = np.where(rng.random(good.shape, np.float32) < self.bias, good, other)
            keys[kept + born :] = rng.random((fresh, decoder.length), np.float32)
            cost[kept:] = penalized(*search.score(*decoder.decode(keys[kept:])))


class _Decoder:
    """Any keys give allowed devices and a topological order. Micro-batches keep GPipe's schedule."""

    def __init__(self, model: CostModel) -> None:
        graph, allowed = model.graph, model.tables.allowed
        self.model, self.length = model, graph.num_groups + model.uses_order * graph.whole.num_ops
        self.choices, self.counts = index(np.argsort(~allowed, axis=1, kind="stable")), allowed.sum(axis=1)
        microbatch = np.arange(graph.num_ops) // graph.whole.num_ops
        self.phase = floats((microbatch + graph.microbatches * graph.backward) * (graph.microbatches > 1))

    def decode(self, keys: Keys) -> tuple[Index, Index | None]:
        groups, ops = len(self.choices), len(self.phase)
        assignments = self.choices[np.arange(groups), (keys[:, :groups] * self.counts).astype(np.intp)]
        if not self.model.uses_order:
            return assignments, None
        priorities, orders = np.array(keys[:, groups:]), np.empty((len(keys), ops), np.uint32)

        def run(rows: slice) -> None:
            scratch = np.empty(ops, np.uint32), new_heaps([ops])
            _order_by_priority(self.model.tables, priorities[rows], self.phase, *scratch, orders[rows])

        over_rows(run, len(keys), 4 * ops)
        return assignments, orders


@kernel
def _order_by_priority(
    tables: Tables, priorities: Keys, phase: Floats, waiting: Index, ready: Heaps, orders: Index
) -> None:
    """Always issue the ready op of the earliest phase and the lowest key."""
    heap, keyed = np.int64(0), priorities.shape[1]
    for row in range(len(orders)):
        for op in range(len(waiting)):
            waiting[op] = tables.input_start[op + 1] - tables.input_start[op]
            if not waiting[op]:
                push(ready, heap, phase[op] + priorities[row, op % keyed], op)
        for here in range(len(waiting)):
            op = orders[row, here] = pop(ready, heap)
            for output in range(tables.output_start[op], tables.output_start[op + 1]):
                tensor = tables.outputs[output]
                for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                    reader = np.int64(tables.readers[read])
                    waiting[reader] -= 1
                    if not waiting[reader]:
                        push(ready, heap, phase[reader] + priorities[row, reader % keyed], reader)

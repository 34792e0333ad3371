"""A biased random-key genetic algorithm over devices and order."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.tables import Index, Tables, index
from laplacer.cost.threads import over_rows
from laplacer.heaps import Heaps, new_heaps, pop, push
from laplacer.jit import kernel
from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.settings import Share
from laplacer.problem.arrays import Floats, Ints, floats, positions
from laplacer.search import Candidate, Search, penalized
from laplacer.search.levels import Levels
from laplacer.search.population import alone_then_aided

Keys = NDArray[np.float32]
_OPS_PER_GENERATION = 2_000_000
_SMALLEST_SHIFT = 0.003  # of a priority; a whole order spans 1


@dataclass(frozen=True, kw_only=True)
class Brkga(SearchPlacer):
    """The search of REGAL (Paliwal et al., ICLR 2020), without its learned distributions of keys.

    A chromosome has a key for each group's device and for each op's priority. A generation keeps the
    elite, adds mutants, and fills up with children of one elite and one other parent.
    """

    name = "brkga"
    population: Annotated[int, Field(ge=4, le=100_000)] = 30
    elite: Annotated[float, Field(gt=0, le=0.5)] = 0.2
    mutants: Annotated[float, Field(ge=0, lt=0.5)] = 0.45
    bias: Share = 0.7  # the chance that a block's keys come from the elite parent

    def run(self, search: Search) -> None:
        alone_then_aided(search, self._evolve)

    def _evolve(self, search: Search, levels: Levels, start: Candidate | None) -> None:
        if not search.may_begin("a population", levels.seconds(0)):
            return
        decoder, rng = _Decoder(search.evaluator), search.rng
        size = min(self.population, max(8, _OPS_PER_GENERATION // search.evaluator.graph.num_ops))
        kept, fresh = max(1, int(self.elite * size)), int(self.mutants * size)
        born, generation = size - kept - fresh, 0
        groups, labels = search.evaluator.graph.num_groups, levels.blocks(0)
        keys = np.empty((size, decoder.length), np.float32)
        keys[:, :groups] = rng.random((size, labels.max() + 1), np.float32)[:, labels]
        keys[:, groups:] = decoder.priorities(index(search.evaluator.order))
        if start:
            keys[:kept] = decoder.encode(start)
        cost = penalized(*search.score(*decoder.decode(keys)))
        while not (search.exhausted or search.solved) and search.has_time_for(levels.seconds(generation)):
            ranking = np.lexsort((-np.arange(size), cost))  # among equals, the young: plateaus are wide
            keys, cost, block = keys[ranking], cost[ranking], levels.blocks(generation)[decoder.group_of_key]
            good, other = keys[rng.integers(kept, size=born)], keys[rng.integers(kept, size, size=born)]
            inherits = rng.random((born, block.max() + 1)) < self.bias
            keys[kept : kept + born] = np.where(inherits[:, block], good, other)
            keys[kept + born :] = _mutants(keys[rng.integers(kept, size=fresh)], block, groups, rng)
            cost[kept:] = penalized(*search.score(*decoder.decode(keys[kept:])))
            generation += 1


def _mutants(keys: Keys, block: Ints, groups: int, rng: np.random.Generator) -> Keys:
    """One block of each row gets a new device, or its ops' priorities shift together, or both."""
    count = len(keys)
    inside, kind = block == rng.integers(block.max() + 1, size=(count, 1)), rng.random((count, 1))
    shift = (rng.normal(size=(count, 1)) * _SMALLEST_SHIFT ** rng.random((count, 1))).astype(np.float32)
    np.copyto(keys[:, :groups], rng.random((count, 1), np.float32), where=inside[:, :groups] & (kind < 0.7))
    keys[:, groups:] += shift * (inside[:, groups:] & (kind > 0.4))
    return keys


class _Decoder:
    """Any keys give allowed devices and a topological order."""

    def __init__(self, evaluator: Evaluator) -> None:
        graph, allowed, self.rule_of = evaluator.graph, evaluator.tables.allowed, evaluator.tables.rule_of
        self.group_of_key = np.r_[: graph.num_groups, graph.group_of[: evaluator.uses_order * graph.num_ops]]
        self.evaluator, self.length = evaluator, len(self.group_of_key)
        self.choices = index(np.argsort(~allowed, axis=1, kind="stable"))
        self.counts = allowed.sum(axis=1)[self.rule_of]

    def encode(self, plan: Candidate) -> Floats:
        devices = (np.argsort(self.choices, axis=1)[self.rule_of, plan.assignment] + 0.5) / self.counts
        return np.append(devices, self.priorities(plan.order))

    def priorities(self, order: Index) -> Floats:
        return floats(positions(order) / len(order) if self.evaluator.uses_order else [])

    def decode(self, keys: Keys) -> tuple[Index, Index | None]:
        groups, ops = len(self.rule_of), self.evaluator.graph.num_ops
        assignments = self.choices[self.rule_of, (keys[:, :groups] * self.counts).astype(np.intp)]
        if not self.evaluator.uses_order:
            return assignments, None
        priorities, orders = np.array(keys[:, groups:]), np.empty((len(keys), ops), np.uint32)

        def run(rows: slice) -> None:
            scratch = np.empty(ops, np.uint32), new_heaps([ops])
            _order_by_priority(self.evaluator.tables, priorities[rows], *scratch, orders[rows])

        over_rows(run, len(keys), 4 * ops)
        return assignments, orders


@kernel
def _order_by_priority(tables: Tables, priorities: Keys, waiting: Index, ready: Heaps, orders: Index) -> None:
    """Always issue the ready op with the lowest key."""
    heap = np.int64(0)
    for row in range(len(orders)):
        for op in range(len(waiting)):
            waiting[op] = tables.input_start[op + 1] - tables.input_start[op]
            if not waiting[op]:
                push(ready, heap, np.float64(priorities[row, op]), op)
        for here in range(len(waiting)):
            op = orders[row, here] = pop(ready, heap)
            for output in range(tables.output_start[op], tables.output_start[op + 1]):
                tensor = tables.outputs[output]
                for read in range(tables.reader_start[tensor], tables.reader_start[tensor + 1]):
                    reader = np.int64(tables.readers[read])
                    waiting[reader] -= 1
                    if not waiting[reader]:
                        push(ready, heap, np.float64(priorities[row, reader]), reader)

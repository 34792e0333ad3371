"""Topological order of ops, and the cycle that prevents one."""

import heapq
from collections.abc import Sequence

import numpy as np

from laplacer.errors import LaplacerError
from laplacer.problem.arrays import Ints, by_row, ints


def topological_order(names: Sequence[str], sources: Ints, targets: Ints) -> Ints:
    """The topological order that stays closest to the ops' own: always the first ready op."""
    count = len(names)
    if (sources < targets).all():
        return np.arange(count, dtype=np.int32)
    starts, successors = (array.tolist() for array in by_row(sources, targets, count))
    waiting = np.bincount(targets, minlength=count).tolist()
    ready, order = [op for op in range(count) if not waiting[op]], []
    while ready:
        op = heapq.heappop(ready)
        order.append(op)
        for successor in successors[starts[op] : starts[op + 1]]:
            waiting[successor] -= 1
            if not waiting[successor]:
                heapq.heappush(ready, successor)
    if len(order) < count:
        stuck = np.array(waiting)[sources] > 0
        cycle = [names[op] for op in _find_cycle(sources[stuck], targets[stuck])]
        shown = " -> ".join([*cycle[:20], *["..."] * (len(cycle) > 20), cycle[0]])
        raise LaplacerError(f"the graph has a cycle: {shown}. Remove one of these edges, or unroll the loop.")
    return ints(order)


def _find_cycle(sources: Ints, targets: Ints) -> list[int]:
    """A cycle among the ops that never became ready. Each waits for another, so a walk back must loop."""
    predecessor = dict(zip(targets.tolist(), sources.tolist(), strict=True))
    op, visited = int(sources[0]), dict[int, int]()
    while op not in visited:
        visited[op] = len(visited)
        op = predecessor[op]
    return list(visited)[visited[op] :][::-1]

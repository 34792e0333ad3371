"""A critical path, and where every other op stands against it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from laplacer.cost.tables import Index, Tables, index
from laplacer.jit import kernel
from laplacer.problem import Graph
from laplacer.problem.arrays import Floats, Ints, floats, ints, positions
from laplacer.timing import later


@kernel
def _relax(sources: Index, targets: Index, cost: Floats, value: Floats) -> None:
    """Raise each target's value to its source's value plus cost. Edges come in topological order."""
    for edge in range(len(sources)):
        source, target = sources[edge], targets[edge]
        value[target] = later(value[target], value[source] + cost[source])


def extreme_seconds(tables: Tables) -> Floats:
    """Each op's time in each column, infinite where it may not run.

    A column of several speeds comes twice: for the fastest device that the op may use, and further right
    for its slowest device. The time is least on the first, and time x speed on the second.
    """
    times, rule = tables.times, tables.rule_of[tables.group_of]
    fast, slow = [], []
    for column, listed in enumerate(times.seconds.T):
        devices = np.flatnonzero(times.column_of == column)
        usable = tables.allowed[:, devices].max(axis=1)[rule]
        if times.is_scaled:
            devices = devices[np.argsort(-times.speed[devices])]
            listed = times.on(devices[tables.allowed[:, devices].argmax(axis=1)][rule])
            slow.append(np.where(usable, times.on(devices[-1:]), np.inf))
        fast.append(np.where(usable, listed, np.inf))
    return np.column_stack(fast + slow)


@dataclass(frozen=True, eq=False)
class CriticalPath:
    """The path's ops are milestones 1, 2, ...; milestone 0 is the step's start, and one more is its end."""

    graph: Graph
    seconds: Floats  # (ops, columns), from `extreme_seconds`
    fastest: Floats  # (ops,)
    head: Floats  # (ops,) the least time before the op starts
    tail: Floats  # (ops,) the least time after it ends
    path: Ints
    after: Ints  # (ops,) the last milestone that the op is, or waits for
    before: Ints  # (ops,) the first milestone that the op is, or that waits for it

    @classmethod
    def of(cls, graph: Graph, tables: Tables) -> "CriticalPath":
        seconds = extreme_seconds(tables)
        fastest, edges = floats(seconds.min(axis=1)), np.array(graph.edges)
        edges = edges[:, np.argsort(positions(graph.order)[edges[0]])]
        forwards, backwards = index(edges), index(edges[::-1, ::-1])
        head, tail, after, before, free = np.zeros((5, graph.num_ops))
        _relax(*forwards, fastest, head)
        _relax(*backwards, fastest, tail)
        tight = edges[:, tail[edges[0]] == tail[edges[1]] + fastest[edges[1]]]
        following = np.full(graph.num_ops, -1)
        following[tight[0]] = tight[1]
        path, successor = [int((tail + fastest).argmax())], following.tolist()
        while successor[path[-1]] >= 0:
            path.append(successor[path[-1]])
        milestones = ints(path)
        after[milestones], before[milestones] = np.arange(1, len(path) + 1), np.arange(len(path), 0, -1)
        _relax(*forwards, free, after)
        _relax(*backwards, free, before)
        return cls(graph, seconds, fastest, head, tail, milestones, ints(after), ints(len(path) + 1 - before))

    @cached_property
    def stash(self) -> Floats:
        """Bytes of tensors that each group's device must hold at one moment, whatever the order.

        A tensor made before a milestone, and read in its own group after it, is alive as that milestone
        runs. The milestone with the most such bytes is taken: in training, the turn to the backward pass.
        """
        graph, (producers, readers) = self.graph, self.graph.edges
        local = graph.group_of[producers] == graph.group_of[readers]
        first = self.before[graph.tensor_producer]
        last = first - 1
        np.maximum.at(last, graph.read_tensor[local], self.after[readers[local]])
        size, milestones = graph.tensor_bytes, len(self.path) + 3
        busiest = np.cumsum(
            np.bincount(first, size, milestones) - np.bincount(last + 1, size, milestones)
        ).argmax()
        alive = (first <= busiest) & (busiest <= last)
        return floats(np.bincount(graph.group_of[graph.tensor_producer], size * alive, graph.num_groups))

"""Placeto's decision process, for many episodes in lockstep."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from laplacer.cost.evaluator import Evaluator
from laplacer.cost.ledger_bank import LedgerBank
from laplacer.cost.tables import Index, index
from laplacer.problem.arrays import Floats, Ints, number_by_first, positions
from laplacer.search import Search
from laplacer.search.scheduling.ranks import mean_transfer_seconds

Features = NDArray[np.float32]
# From a device for each group, and the numbers of those rows' episodes, to step times and overflows.
Score = Callable[[Index, np.ndarray], tuple[Floats, Floats]]


class NodeGraph:
    """What a policy sees: one node per group, or per label, numbered in the order of their visits.

    Nodes are visited as their first ops come in the default order. A backward op reads against that
    order, so every edge is turned to point from the earlier node to the later one.
    """

    def __init__(self, evaluator: Evaluator, labels: ArrayLike | None = None) -> None:
        graph = evaluator.graph
        label_of_op = graph.group_of if labels is None else np.asarray(labels)[graph.group_of]
        node_of_op = number_by_first(label_of_op[evaluator.order])[positions(evaluator.order)]
        self.num_nodes, self.num_devices = int(node_of_op.max()) + 1, evaluator.cluster.num_devices
        self.serial_time = float(evaluator.total_seconds.min()) or 1.0
        self.node_of_group: Ints = np.empty(graph.num_groups, np.int32)
        self.node_of_group[graph.group_of] = node_of_op
        self.allowed = np.ones((self.num_nodes, self.num_devices), bool)
        node, rule = np.unique([self.node_of_group, evaluator.tables.rule_of], axis=1)
        np.logical_and.at(self.allowed, node, evaluator.tables.allowed[rule])

        ends = np.sort(node_of_op[np.stack(graph.edges)], axis=0).astype(np.int64)
        crosses = ends[0] != ends[1]
        keys, edge_of = np.unique(ends[0, crosses] * self.num_nodes + ends[1, crosses], return_inverse=True)
        self.edge_index = np.stack(np.divmod(keys, self.num_nodes))
        moving = np.bincount(edge_of, mean_transfer_seconds(evaluator)[graph.read_tensor[crosses]], len(keys))
        self.edge_costs = np.log1p(moving * self.num_nodes / self.serial_time).astype(np.float32)

        sent, owner = np.unique(graph.read_tensor[crosses]), node_of_op[graph.tensor_producer]
        totals = [
            np.bincount(node_of_op, evaluator.tables.times.seconds.mean(axis=1), self.num_nodes),
            np.bincount(owner[sent], graph.tensor_bytes[sent], self.num_nodes),
            np.bincount(node_of_op, graph.state_bytes, self.num_nodes)
            + np.bincount(owner, graph.tensor_bytes, self.num_nodes),
        ]
        self.costs = np.column_stack([total / (total.max() or 1) for total in totals]).astype(np.float32)
        self.num_features = self.costs.shape[1] + 2 + self.num_devices

    def features(self, placements: Index, current: int | NDArray[np.integer]) -> Features:
        """`(nodes, batch, features)`: time, output bytes, memory, visited, current, device one-hot."""
        nodes = np.arange(self.num_nodes)[:, None]
        x = np.zeros((self.num_nodes, len(placements), self.num_features), np.float32)
        x[..., :3], x[..., 3], x[..., 4] = self.costs[:, None], nodes < current, nodes == current
        x[nodes, np.arange(len(placements)), 5 + placements.T] = 1
        return x

    def random_placements(self, count: int, rng: np.random.Generator) -> Index:
        return index((rng.random((count, *self.allowed.shape)) + self.allowed).argmax(axis=2))


class Episodes:
    """Each starts from a full placement, `(episodes, nodes)`, and re-places one node per step.

    A step's reward is the drop in `cost`: the step time, with a penalty where memory overflows.
    """

    def __init__(self, nodes: NodeGraph, score: Score, starts: Index, markup: float = 1.0) -> None:
        self.markup = markup  # of the penalty
        self.nodes, self.score, self.placements, self.current = nodes, score, starts.copy(), 0
        self.step_time, self.overflow = score(starts[:, nodes.node_of_group], np.arange(len(starts)))

    @property
    def cost(self) -> Floats:
        """The penalty is added, not multiplied, and mild: a steep one drowns the other rewards in noise."""
        penalty = self.nodes.serial_time * (0.05 * (self.overflow > 0) + 1.5 * self.overflow)
        return self.step_time + self.markup * penalty

    @property
    def done(self) -> bool:
        return self.current == self.nodes.num_nodes

    def step(self, devices: NDArray[np.integer]) -> Floats:
        """Only the episodes whose placement changes are simulated again."""
        before, moved = self.cost, np.flatnonzero(devices != self.placements[:, self.current])
        self.placements[:, self.current] = devices
        self.current += 1
        if len(moved):
            assignments = self.placements[moved].take(self.nodes.node_of_group, axis=1)
            self.step_time[moved], self.overflow[moved] = self.score(assignments, moved)
        return before - self.cost


class CountedScore:
    """A `Score` that a search counts. Each episode keeps a ledger of its memory, which a step only amends."""

    def __init__(self, search: Search, episodes: int) -> None:
        self.search, self.evaluator = search, search.evaluator
        if self.evaluator.rule == "stream":
            self.ledgers = LedgerBank(self.evaluator.tables, index(self.evaluator.order), episodes)
            self.evaluator = replace(self.evaluator, peak_memory=self._peaks)

    def __call__(self, assignments: Index, episodes: np.ndarray) -> tuple[Floats, Floats]:
        self.episodes = episodes
        return self.search.score_by(self.evaluator, assignments)

    def _peaks(self, assignments: Index, orders: Index) -> Floats:
        return self.ledgers.peaks(self.episodes[: len(assignments)], assignments)

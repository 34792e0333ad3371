"""Annealing of devices under any cost model, through batches of whole plans.

The order stays the start's, unless a scheduler is given that makes one for each plan.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from laplacer.cost.tables import Index, index
from laplacer.problem.arrays import Floats
from laplacer.search.annealing.loop import Solution
from laplacer.search.annealing.metropolis import metropolis
from laplacer.search.random_state import new_random_state
from laplacer.search.tracker import Candidate, Search, penalized

Scheduler = Callable[[Index], Index]  # from an assignment to an order
_HOTTEST, _COLDEST = 0.7, 0.007  # in units of the step time per group
_OPS_PER_BATCH, _LARGEST_BATCH, _FEWEST_BATCHES = 200_000, 32, 200
_LARGEST_SCHEDULED = 4  # a batch saves nothing on scheduling, which takes most of the time


class _Settings(NamedTuple):
    temperature: float
    width: int  # neighbours in one batch


class BatchChain:
    """A move is a batch of neighbours, of which one is drawn by Boltzmann weight.

    While most moves fail, a batch is worth about as many single steps. The model spreads it over threads.
    """

    def __init__(self, search: Search, start: Candidate, scheduler: Scheduler | None) -> None:
        self.scheduler = scheduler
        self.search, self.moves, self.random = search, _Moves(search), new_random_state(search.rng)
        self.assignment, self.order = index(start.assignment), start.order
        self.cost = _cost_of(start)
        self.neighbours, self.drawn = self.assignment[None], (self.assignment, self.cost)

    def advance(self, settings: _Settings, evaluations: int) -> tuple[None, int]:
        """`search.score` counts the evaluations and keeps the best plan."""
        _steps(self.search, self, settings, 1)
        return None, 0

    def continue_from(self, solution: Solution) -> None:
        """The solution is always the best plan so far, so its cost is known."""
        self.assignment, self.cost = solution[0], _cost_of(self.search.incumbent)


def _propose(search: Search, chain: BatchChain, settings: _Settings) -> bool:
    rows = chain.neighbours = chain.moves.neighbours(np.tile(chain.assignment, (settings.width, 1)))
    rows[::3] = chain.moves.neighbours(rows[::3])  # two changes at once can pass a full device
    return True


def _evaluate(search: Search, chain: BatchChain, settings: _Settings, allowance: float) -> float:
    orders = list(map(chain.scheduler, chain.neighbours)) if chain.scheduler else chain.order
    costs = _costs(*search.score(chain.neighbours, orders))
    row = (costs - settings.temperature * search.rng.gumbel(size=len(costs))).argmin()
    chain.drawn = chain.neighbours[row], float(costs[row])
    return 0.0 if chain.drawn[1] == chain.cost else chain.drawn[1] - chain.cost  # both may be infinite


def _keep(search: Search, chain: BatchChain, settings: _Settings) -> None:
    chain.assignment, chain.cost = chain.drawn


_steps = metropolis(propose=_propose, evaluate=_evaluate, keep=_keep, undo=lambda *_: None)


def _costs(times: Floats, overflow: Floats) -> Floats:
    return penalized(np.where(overflow > 0, np.maximum(times, 1e-9), times), overflow)


def _cost_of(plan: Candidate) -> float:
    return float(_costs(np.array(plan.step_time), np.array(plan.overflow)))


class BatchAnnealer:
    """One chain, since a cost model from outside need not be safe in threads."""

    threads, meetings, stride = 1, 4, math.inf

    def __init__(self, search: Search, scheduler: Scheduler | None = None) -> None:
        self.search, self.scheduler = search, scheduler
        affordable = search.affordable(10**9) // _FEWEST_BATCHES
        largest = _LARGEST_SCHEDULED if scheduler else _LARGEST_BATCH
        self.width = max(2, min(largest, _OPS_PER_BATCH // search.evaluator.graph.num_ops, affordable))

    def new_chain(self, start: Candidate) -> BatchChain:
        return BatchChain(self.search, start, self.scheduler)

    def settings(self, progress: float, moves: float, leader: BatchChain | None) -> _Settings:
        best = self.search.incumbent
        scale = (best.step_time or 1.0) / len(best.assignment)
        return _Settings(scale * _HOTTEST * (_COLDEST / _HOTTEST) ** progress, self.width)

    def meeting_point(self, leader: BatchChain) -> Solution:
        return self.search.incumbent.assignment, self.search.incumbent.order


class _Moves:
    """Random changes to many assignments at once."""

    def __init__(self, search: Search) -> None:
        graph = search.evaluator.graph
        self.rng, self.tables = search.rng, search.evaluator.tables
        ends = graph.group_of[np.array(graph.edges)]
        ends = ends[:, ends[0] != ends[1]]
        self.edges = np.concatenate([ends, ends[::-1]], axis=1)
        self.position = np.empty(graph.num_groups, np.int32)  # of each group, by its first op in the order
        first = np.unique(graph.group_of[graph.order], return_index=True)[1]
        self.position[np.argsort(first)] = np.arange(graph.num_groups)

    def neighbours(self, rows: Index) -> Index:
        """Send a run of groups from one device to another; a quarter of the time, trade the two's parts.

        The run starts at a random group, or at one end of a cut edge to join the other end.
        """
        rng, count, groups, devices = self.rng, len(rows), len(self.position), len(self.tables.capacity)
        each, seed = np.arange(count), rng.integers(groups, size=count)
        target = (rows[each, seed] + rng.integers(1, devices, size=count)) % devices
        if self.edges.size:
            near, far = self.edges[:, rng.integers(self.edges.shape[1], size=(count, 8))]
            is_cut = rows[each[:, None], near] != rows[each[:, None], far]
            pick, joins = is_cut.argmax(axis=1), is_cut.any(axis=1) & (rng.random(count) < 0.5)
            seed = np.where(joins, near[each, pick], seed)
            target = np.where(joins, rows[each, far[each, pick]], target)
        length = np.exp(math.log(groups + 1) * rng.random(count) ** 2).astype(np.int32)
        first = self.position[seed] - (length - 1) * rng.integers(2, size=count, dtype=np.int32)
        inside = (self.position - first[:, None]).view(np.uint32) < length[:, None]
        source, trades = rows[each, seed], rng.random(count) < 0.25
        leaves = inside & (rows == source[:, None])
        returns = inside & (rows == target[:, None]) & trades[:, None]
        if not self.tables.allowed.all():
            leaves &= self.tables.obeyed(target[:, None])
            returns &= self.tables.obeyed(source[:, None])
        np.copyto(rows, target[:, None], where=leaves, casting="unsafe")
        np.copyto(rows, source[:, None], where=returns)
        return rows

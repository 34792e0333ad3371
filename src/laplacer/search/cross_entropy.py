"""The cross-entropy method over blocks of groups, from coarse to fine."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from laplacer.cost.tables import Index, index
from laplacer.jit import kernel
from laplacer.problem.arrays import Floats, Ints
from laplacer.search.levels import Levels
from laplacer.search.pipeline import is_pipelined, one_f_one_b
from laplacer.search.scheduling.dispatch import critical_first_order
from laplacer.search.starts import random_assignments
from laplacer.search.tracker import Candidate, Search, score_batch

_OPS_PER_GENERATION = 4_000_000
_PATIENCE = 8  # generations without a better elite, before the next round
_CHANGES = 2.0  # blocks per sample that leave the leader's devices, as a round begins
_rank = attrgetter("rank")


@dataclass(frozen=True)
class BlockSearch:
    """Each block has a distribution over devices, which moves towards the best samples' choices."""

    population: int = 64
    elite: float = 0.1
    step: float = 0.5

    def evolve(self, search: Search, levels: Levels, start: Candidate | None, rounds: Iterable[int]) -> None:
        """`rounds` gives the level of each. Without a start, the first draws every device."""
        evaluator, changes = search.evaluator, _CHANGES if start else np.inf
        leader = start or score_batch(search, random_assignments(search, 1), index(evaluator.order))[0]
        for level in rounds:
            if search.exhausted or search.solved:
                return
            if not search.has_time_for(self._round_seconds(search, levels, level)):
                return
            leader, changes = self._converge(search, levels.blocks(level), leader, changes), _CHANGES
            if evaluator.uses_order and not search.exhausted:
                reorder = one_f_one_b if is_pipelined(evaluator) else critical_first_order
                leader, _ = score_batch(
                    search, leader.assignment[None], reorder(evaluator, leader.assignment), leader
                )

    def _size(self, search: Search) -> int:
        return min(self.population, max(8, _OPS_PER_GENERATION // search.evaluator.graph.num_ops))

    def _round_seconds(self, search: Search, levels: Levels, level: int) -> float:
        """Roughly how long a round takes up to the end of its first generation."""
        chances = levels.size(level) * search.evaluator.cluster.num_devices
        return levels.seconds(level) + chances * (5e-8 + 1e-9 * self._size(search))

    def _converge(self, search: Search, labels: Ints, leader: Candidate, changes: float) -> Candidate:
        """One round, in the leader's order. A block takes a device, or else keeps the leader's devices."""
        base, order = leader.assignment, leader.order
        tables = search.evaluator.tables
        allowed = tables.allowed[tables.rule_of[np.unique(labels, return_index=True)[1]]]
        (count, keep), uniform = allowed.shape, allowed / allowed.sum(axis=1, keepdims=True)
        away, noise = min(1.0, changes / count), np.column_stack([uniform, np.ones(count)]) / (count + 4)
        chances = np.column_stack([away * uniform, np.full(count, 1 - away)])
        size = self._size(search)
        choices, first_cell = np.zeros((size, count), np.uint32), np.arange(0, chances.size, keep + 1)
        lowest, stalled = np.inf, 0
        while stalled < _PATIENCE and not (search.exhausted or search.solved):
            running = np.cumsum(chances + noise, axis=1)
            _draw(running / running[:, -1:], search.rng.random(choices.shape), choices)
            devices = choices[:, labels]
            found, cost = score_batch(search, np.where(devices == keep, base, devices), order)
            leader = min(found, leader, key=_rank)
            best = np.argsort(cost, kind="stable")[: max(1, round(self.elite * size))]
            counts = np.bincount((choices[best] + first_cell).ravel(), minlength=chances.size)
            chances += self.step * (counts.reshape(chances.shape) / len(best) - chances)
            level = cost[best].mean()
            lowest, stalled = (level, 0) if level < lowest else (lowest, stalled + 1)
        return leader


@kernel
def _draw(running: Floats, randoms: Floats, samples: Index) -> None:
    """Each sample is the number of running sums, of its group's chances, that its random number reaches."""
    for row in range(len(samples)):
        for group in range(len(running)):
            device = 0
            for column in range(running.shape[1] - 1):
                device += running[group, column] <= randoms[row, group]
            samples[row, group] = device

"""The cross-entropy method over independent device choices."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated

import numpy as np
from pydantic import Field

from laplacer.cost.compiled import kernel
from laplacer.cost.tables import Index, index
from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.settings import Share
from laplacer.problem.arrays import Floats, Ints
from laplacer.search import Candidate, Search, penalized
from laplacer.search.dispatch import critical_first_order
from laplacer.search.pipeline import is_pipelined, one_f_one_b
from laplacer.search.population import Blocks, alone_then_aided
from laplacer.search.starts import random_assignments

_OPS_PER_GENERATION = 4_000_000
_PATIENCE = 8  # generations without a better elite, before the next round
_CHANGES = 2.0  # blocks per sample that leave the leader's devices, as a round begins
_rank = attrgetter("rank")


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(SearchPlacer):
    """The search of Post (Gao et al., NeurIPS 2018), without its policy-gradient steps.

    Each block of groups has a distribution over devices, which moves towards the best samples' choices.
    """

    name = "cem"
    population: Annotated[int, Field(ge=2, le=100_000)] = 64
    elite: Share = 0.1
    step: Share = 0.5  # how far a distribution moves towards the elite's frequencies

    def run(self, search: Search) -> None:
        alone_then_aided(search, self._evolve)

    def _evolve(self, search: Search, blocks: Blocks, start: Candidate | None) -> None:
        """Rounds on ever finer blocks, over and over. Without a start, the first draws every device."""
        model, level = search.model, 0
        leader = start or _best_of(search, random_assignments(search, 1), index(model.order))[0]
        while not (search.exhausted or search.solved):
            leader = self._converge(
                search, blocks.level(level), leader, _CHANGES if start or level else np.inf
            )
            level += 1
            if model.uses_order and not search.exhausted:
                order = (one_f_one_b if is_pipelined(model) else critical_first_order)(
                    model, leader.assignment
                )
                leader = min(leader, _best_of(search, leader.assignment[None], order)[0], key=_rank)

    def _converge(self, search: Search, labels: Ints, leader: Candidate, changes: float) -> Candidate:
        """One round, in the leader's order. A block takes a device, or else keeps the leader's devices."""
        base, order = leader.assignment, leader.order
        allowed = search.model.tables.allowed[np.unique(labels, return_index=True)[1]]
        (count, keep), uniform = allowed.shape, allowed / allowed.sum(axis=1, keepdims=True)
        away, noise = min(1.0, changes / count), np.column_stack([uniform, np.ones(count)]) / (count + 4)
        chances = np.column_stack([away * uniform, np.full(count, 1 - away)])
        size = min(self.population, max(8, _OPS_PER_GENERATION // len(order)))
        choices, first_cell = np.zeros((size, count), np.uint32), np.arange(0, chances.size, keep + 1)
        lowest, stalled = np.inf, 0
        while stalled < _PATIENCE and not (search.exhausted or search.solved):
            running = np.cumsum(chances + noise, axis=1)
            _draw(running / running[:, -1:], search.rng.random(choices.shape), choices)
            devices = choices[:, labels]
            found, cost = _best_of(search, np.where(devices == keep, base, devices), order)
            leader = min(found, leader, key=_rank)
            best = np.argsort(cost, kind="stable")[: max(1, round(self.elite * size))]
            counts = np.bincount((choices[best] + first_cell).ravel(), minlength=chances.size)
            chances += self.step * (counts.reshape(chances.shape) / len(best) - chances)
            level = cost[best].mean()
            lowest, stalled = (level, 0) if level < lowest else (lowest, stalled + 1)
        return leader


def _best_of(search: Search, rows: Index, order: Index) -> tuple[Candidate, Floats]:
    """The best row, and every row's cost."""
    times, overflow = search.score(rows, order)
    top = np.lexsort((times, overflow))[0]
    return Candidate(overflow[top], times[top], rows[top], order), penalized(times, overflow)


@kernel
def _draw(running: Floats, randoms: Floats, samples: Index) -> None:
    """Each sample is the number of running sums, of its group's chances, that its random number reaches."""
    for row in range(len(samples)):
        for group in range(len(running)):
            device = 0
            for column in range(running.shape[1] - 1):
                device += running[group, column] <= randoms[row, group]
            samples[row, group] = device

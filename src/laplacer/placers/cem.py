"""The cross-entropy method over independent device choices."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from laplacer.cost.compiled import kernel
from laplacer.cost.tables import Index, index
from laplacer.placers.protocol import SearchPlacer
from laplacer.placers.settings import Share
from laplacer.problem.arrays import Floats
from laplacer.search import Search, penalized
from laplacer.search.dispatch import remaining_paths
from laplacer.search.pipeline import is_pipelined, score_partition
from laplacer.search.starts import random_assignments

_OPS_PER_GENERATION = 4_000_000
_PATIENCE = 100  # generations without a better elite, before a restart


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(SearchPlacer):
    """The search of Post (Gao et al., NeurIPS 2018), without its policy-gradient steps.

    Each group has a distribution over devices, which moves towards the choices of the best samples.
    """

    name = "cem"
    population: Annotated[int, Field(ge=2, le=100_000)] = 128
    elite: Share = 0.1
    step: Share = 0.3  # how far a distribution moves towards the elite's frequencies
    exploration: Annotated[float, Field(ge=0)] = 1.0  # groups per sample whose device is drawn uniformly

    def run(self, search: Search) -> None:
        size = min(self.population, max(8, _OPS_PER_GENERATION // search.model.graph.num_ops))
        with search.share(0.98):
            order = _better_order(search, size)
            while not (search.exhausted or search.solved):
                self._converge(search, order, size)
        if not (search.exhausted or search.solved):
            score_partition(search, search.incumbent.assignment)

    def _converge(self, search: Search, order: Index, size: int) -> None:
        allowed = search.model.tables.allowed
        uniform = allowed / allowed.sum(axis=1, keepdims=True)
        chances, noise = uniform.copy(), min(0.2, self.exploration / len(allowed))
        samples, first_cell = (
            np.zeros((size, len(allowed)), np.uint32),
            np.arange(0, allowed.size, allowed.shape[1]),
        )
        lowest, stalled = np.inf, 0
        while stalled < _PATIENCE and not (search.exhausted or search.solved):
            running = np.cumsum((1 - noise) * chances + noise * uniform, axis=1)
            _draw(running / running[:, -1:], search.rng.random(samples.shape), samples)
            cost = penalized(*search.score(samples, order))
            best = np.argsort(cost, kind="stable")[: max(1, round(self.elite * size))]
            counts = np.bincount((samples[best] + first_cell).ravel(), minlength=allowed.size)
            chances += self.step * (counts.reshape(allowed.shape) / len(best) - chances)
            level = cost[best].mean()
            lowest, stalled = (level, 0) if level < lowest else (lowest, stalled + 1)


def _better_order(search: Search, size: int) -> Index:
    """The default order, or longest remaining path first, whichever suits random assignments better."""
    model, default = search.model, index(search.model.order)
    samples = random_assignments(search, min(size, 8))
    usual = penalized(*search.score(samples, default)).mean()
    if not model.uses_order or is_pipelined(model) or search.exhausted:
        return default
    remaining = remaining_paths(model, model.tables.seconds.mean(axis=1))
    by_path = default[np.argsort(-remaining[default], kind="stable")]
    return by_path if penalized(*search.score(samples, by_path)).mean() < usual else default


@kernel
def _draw(running: Floats, randoms: Floats, samples: Index) -> None:
    """Each sample is the number of running sums, of its group's chances, that its random number reaches."""
    for row in range(len(samples)):
        for group in range(len(running)):
            device = 0
            for column in range(running.shape[1] - 1):
                device += running[group, column] <= randoms[row, group]
            samples[row, group] = device

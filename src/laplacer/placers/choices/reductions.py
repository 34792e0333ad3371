"""Choosing how a placement's gradients are all-reduced, by simulating the ways that are worth it."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from laplacer.collectives import Algorithm, Choice, choose
from laplacer.cost.step_model import StepModel
from laplacer.cost.tasks import TimedTasks
from laplacer.lowering.collectives import SMALLEST_BUCKET, Gradients, finest_bucket
from laplacer.placers.choices.results import Results
from laplacer.placers.choices.spending import Spending
from laplacer.problem import Cluster
from laplacer.problem.arrays import Ints
from laplacer.problem.replication import Reduction
from laplacer.search.tracker import BRIEF

_USUAL_MESSAGES = 2**18  # in a step: a reduction with more is not tried
_TREES = ("knomial", "hierarchical")
_SECONDS_PER_MESSAGE, _SECONDS_PER_COPY = 2e-6, 1.5e-6  # roughly, to simulate one
_SECONDS_PER_RANK = 1.5e-3  # roughly, to choose a tree and a ring

HasTime = Callable[[float], bool]  # whether there is time for work of about so many seconds


class ReductionTuner:
    def __init__(self, spending: Spending, results: Results) -> None:
        self.spending, self.results = spending, results
        self.timing_seconds = 0.0  # what the last simulation of all replicas took

    def best(
        self, step: StepModel, assignment: Ints, order: Ints, thorough: bool, share: float
    ) -> TimedTasks | None:
        """The first way, which costs no evaluation, or if `thorough` the fastest. None if time is short."""
        spending, best, has_time = self.spending, None, partial(self._has_time, share)
        copies = len(step.lowered.tasks(assignment, order).copies.tensor) * step.choices.replicas
        for its_order, reduction in _ways_to_reduce(step, assignment, order, has_time):
            if self.results.has_a_plan and not spending.has_time_for(_SECONDS_PER_COPY * copies):
                break
            began = spending.seconds
            timed = step.time(assignment, its_order, reduction)
            spending.evaluations += best is not None
            self.timing_seconds = spending.seconds - began
            best = timed if best is None or timed.step_time < best.step_time else best
            if not thorough or spending.is_spent() or not spending.has_time_for(self.timing_seconds):
                break
        return best

    def _has_time(self, share: float, seconds: float) -> bool:
        """Half of the time is left for other reductions and choices."""
        if not (has_time := seconds <= BRIEF or self.spending.has_time_for(2 * seconds, share)):
            self.spending.untried["every way to reduce the gradients"] = None
        return has_time


def _ways_to_reduce(
    step: StepModel, assignment: Ints, order: Ints, has_time: HasTime
) -> Iterator[tuple[Ints, Reduction]]:
    """Every reduction, then the default order: the placer did not know that late gradients cost time."""
    yield from ((order, reduction) for reduction in _reductions(step, assignment, order, has_time))
    usual = step.evaluator.order
    if (order != usual).any() and step.model.fits(assignment[None])[0]:
        yield usual, next(_reductions(step, assignment, usual, has_time))


def _reductions(step: StepModel, assignment: Ints, order: Ints, has_time: HasTime) -> Iterator[Reduction]:
    """Bucket sizes, each with the best tree and ring for the device set with most gradients.

    There is always one, and the workspace of each fits.
    What there is no time to choose or to simulate is left out.
    """
    gradients, cluster, found, is_hurried = step.gradients(assignment), step.cluster, False, False
    spare = cluster.memory[gradients.grid] - step.evaluator.peaks_of(assignment, order)
    devices = tuple(gradients.grid[:, gradients.nbytes.argmax()].tolist())
    finest = finest_bucket(step.graph, len(gradients.nbytes))
    sizes = [
        *filter(None, dict.fromkeys(math.ceil(min(finest * s, gradients.nbytes.max())) for s in (1, 4, 16)))
    ]
    if gradients.fabric.uses_nccl:  # no tree beats its ring
        rings = (Reduction(size, "ring") for size in sizes or [SMALLEST_BUCKET])
        yield next(rings)
        yield from (ring for ring in rings if (gradients.workspace(ring) <= spare).all())
        return
    for size in sizes:
        if not has_time(_SECONDS_PER_RANK * len(devices)):
            is_hurried = True
            break
        choices = [_best_of(_TREES, size, cluster, devices)]
        if 2 * len(devices) ** 2 * gradients.nbytes.sum() / size <= _USUAL_MESSAGES:
            choices.append(_best_of(("ring",), size, cluster, devices))
        for choice in sorted(choices, key=lambda choice: choice.seconds):
            reduction = _reduction(size, choice.algorithm)
            messages = gradients.messages(reduction)
            if messages > _USUAL_MESSAGES or (gradients.workspace(reduction) > spare).any():
                continue
            if has_time(_SECONDS_PER_MESSAGE * messages):
                found = True
                yield reduction
            else:
                is_hurried = True
    if found:
        return
    plain = _plain_reductions(gradients, sizes, devices, has_time) if is_hurried else []
    if fitting := next((one for one in plain if (gradients.workspace(one) <= spare).all()), None):
        yield fitting
    else:  # segments so small that all children's together fit the room set aside
        size = sizes[0] if sizes else SMALLEST_BUCKET
        segment = size // math.ceil(math.log2(max(len(devices), 2)))
        yield _reduction(size, Algorithm("binomial", 2, max(segment, 1)))


def _plain_reductions(
    gradients: Gradients, sizes: list[int], devices: tuple[int, ...], has_time: HasTime
) -> list[Reduction]:
    """Reductions without segments, which need no choosing. Few large buckets are quickest to simulate."""
    cluster, ranks, hops = gradients.fabric.cluster, len(devices), (devices, devices[1:] + devices[:1])
    latency, bandwidth = cluster.latency[hops].max(), cluster.bandwidth[hops].min()
    plain = []
    for size in sizes[::-1]:
        ring_is_faster = ranks * latency + size / bandwidth < math.log2(ranks) * (latency + size / bandwidth)
        ring_messages = 2 * ranks**2 * np.ceil(gradients.nbytes / size).sum()
        if ring_is_faster and has_time(_SECONDS_PER_MESSAGE * ring_messages):
            plain.append(Reduction(size, "ring"))
        plain.append(Reduction(size, "binomial"))
    return plain


@lru_cache(maxsize=64)
def _best_of(among: tuple[str, ...], nbytes: int, cluster: Cluster, devices: tuple[int, ...]) -> Choice:
    return choose("all_reduce", nbytes, cluster, among=among, devices=devices)


def _reduction(bucket_bytes: int, algorithm: Algorithm) -> Reduction:
    name: Any = "binomial" if (algorithm.name, algorithm.radix) == ("knomial", 2) else algorithm.name
    return Reduction(bucket_bytes, name, algorithm.radix, algorithm.segment_bytes)

"""Best-first search over strategies. Estimates only decide what to simulate next, and what to pass over."""

import heapq
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import numpy as np

from laplacer.cost.strategies.job import Job
from laplacer.cost.strategies.rank_times import RankTimes
from laplacer.cost.strategies.step import StrategyStep
from laplacer.lowering.strategies.parallelism import Parallelism
from laplacer.placers.budget import Budget
from laplacer.placers.strategies.options import Degrees, Options, offload_choices
from laplacer.placers.strategies.stages import StageChooser
from laplacer.problem import Strategy
from laplacer.problem.arrays import Ints
from laplacer.problem.plan_data import Progress
from laplacer.search import clock

KEPT = 5  # the best strategy and its alternatives
_OF_NO_INTEREST = 1.5  # a strategy that takes this many times as long as the best is passed over
_LEAST_GAIN = 0.002  # the share that a strategy must promise to save, against the best with its degrees
_OPTIMISM = 0.9  # small kernels can beat the rate of those for a whole batch, which meet the power limit


class StrategySearch:
    def __init__(self, job: Job, given: Strategy, budget: Budget) -> None:
        self.job, self.given, self.budget, self.began = job, given, budget, clock.now()
        self.steps: list[StrategyStep] = []  # all that fit and were simulated
        self.curve: list[Progress] = []
        self.nearest: StrategyStep | None = None  # the one that came nearest to fitting
        self.is_cut_short = False
        self._least_excess = math.inf
        self._best_of: dict[Degrees, StrategyStep] = {}
        self._queue: list[tuple[float, int, Degrees, Callable[[], None]]] = []
        self._turns = count()

    @property
    def seconds(self) -> float:
        return clock.now() - self.began

    @property
    def is_spent(self) -> bool:
        seconds, evaluations = self.budget.seconds or math.inf, self.budget.evaluations or math.inf
        return self.seconds >= seconds or len(self.steps) >= evaluations

    def ranked(self) -> list[StrategyStep]:
        """The best for each of the degrees, and where those are few also the runners-up."""
        bests = sorted(self._best_of.values(), key=lambda step: step.seconds)[:KEPT]
        known = {step.strategy for step in bests}
        others = {step.strategy: step for step in self.steps if step.strategy not in known}
        filling = sorted(others.values(), key=lambda step: step.seconds)[: KEPT - len(bests)]
        return sorted(bests + filling, key=lambda step: step.seconds)

    def run(self) -> None:
        """Search until the budget is spent, and past that until something fits."""
        for offload in offload_choices(self.given):
            options = Options(self.job, self.given, offload)
            alone = _OPTIMISM * self.job.seconds_alone.min()
            for degrees in options.degrees:
                self._push(alone / degrees.devices, degrees, partial(self._try_degrees, options, degrees))
            while self._queue:
                least, _, degrees, explore = heapq.heappop(self._queue)
                if least >= self._cutoff(degrees):
                    continue
                if self.steps and self.is_spent:
                    self.is_cut_short = True
                    return
                explore()
            if self.steps:
                return

    def _push(self, least: float, degrees: Degrees, explore: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (least, next(self._turns), degrees, explore))

    def _cutoff(self, degrees: Degrees) -> float:
        if len(self.steps) < KEPT:
            return math.inf
        bests = sorted(step.seconds for step in self._best_of.values())
        own = self._best_of[degrees].seconds * (1 - _LEAST_GAIN) if degrees in self._best_of else math.inf
        return min(own, _OF_NO_INTEREST * bests[0], *bests[KEPT - 1 : KEPT])

    def _try_degrees(self, options: Options, degrees: Degrees) -> None:
        for devices in options.meshes(degrees):
            for ways in worth_trying(options, devices, at_least_one=self.nearest is None):
                least = _busy_seconds(RankTimes(self.job, ways[0]))
                self._push(least, degrees, partial(self._try_ways, ways, degrees))

    def _try_ways(self, ways: list[Parallelism], degrees: Degrees) -> None:
        for way in ways:
            chooser = StageChooser(RankTimes(self.job, way), self.given)
            if chooser.is_hopeless():
                self._note_miss(chooser)
            else:
                self._push(_least_seconds(chooser.times), degrees, partial(self.simulate, chooser))

    def simulate(self, chooser: StageChooser) -> None:
        degrees, steps = Degrees(*chooser.times.way.devices.shape), len(self.steps)
        for stages in chooser.options():
            step, best = StrategyStep(chooser.times, stages), self._best_of.get(degrees)
            if step.seconds < (best.seconds if best else math.inf):
                if step.seconds < min((each.seconds for each in self._best_of.values()), default=math.inf):
                    self.curve.append(Progress(self.seconds, len(self.steps) + 1, step.step_time))
                self._best_of[degrees] = step
            self.steps.append(step)
            if self.is_spent:
                return
        if len(self.steps) == steps:
            self._note_miss(chooser)

    def _note_miss(self, chooser: StageChooser) -> None:
        if not self.steps and (excess := chooser.excess(chooser.thriftiest).max()) < self._least_excess:
            self.nearest, self._least_excess = StrategyStep(chooser.times, chooser.thriftiest), excess


def worth_trying(options: Options, devices: Ints, at_least_one: bool = False) -> Iterator[list[Parallelism]]:
    """`options.ways`, without those whose state, or one layer's activations, cannot fit."""
    job, limits = options.job, options.job.memory_limits(devices)
    state = job.graph.state_bytes if job.is_training else job.graph.weight_bytes
    if state.sum() > limits.sum() * devices[0].size and not (at_least_one or options.offload):
        return
    for ways in options.ways(devices):
        way = ways[0]
        peak = job.costs(way.tensor, way.sequence_parallel, way.microbatch_size).activations.peak.max()
        if peak <= limits.max() or at_least_one:
            yield ways
        elif peak > limits.max() * way.tensor:  # not even sequence parallelism would help
            return
        at_least_one = False


def _busy_seconds(times: RankTimes) -> float:
    """The step time if the pipeline's ranks shared the work perfectly and never waited."""
    alone = times.passes().seconds.sum(axis=(0, 2)).clip(1e-30)
    return float(times.way.schedule.microbatches / (1 / alone).sum())


def _least_seconds(times: RankTimes) -> float:
    """An optimistic estimate, with the pipeline's bubble and the traffic that cannot be hidden."""
    schedule, sharding, busy = times.way.schedule, times.way.sharding, _busy_seconds(times)
    gather, scatter, all_reduce = (float(np.sum(each, axis=1).min()) for each in times.traffic)
    if schedule.ranks == 1:
        gathers = schedule.microbatches * min(schedule.passes, 2) * _OPTIMISM if sharding.regathers else 1
        scatters = schedule.microbatches if sharding.scatters_each else 1
        return max(busy, gather * gathers + scatter * scatters, all_reduce)
    bubble = (schedule.ranks - 1) / (schedule.virtual_stages * schedule.microbatches)
    bubble *= _OPTIMISM * (0.3 if schedule.passes == 3 else 1)
    return busy * (1 + bubble) + _OPTIMISM * (gather + scatter + all_reduce) / schedule.stages

"""Trying shapes of replicas out of one budget, and keeping the best plan of each kind."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from laplacer.cost import Simulator, Timeline
from laplacer.cost.replicas import Replicas
from laplacer.errors import LaplacerError, NoFitError
from laplacer.placers.budget import Budget
from laplacer.placers.options.replica_shapes import Shape
from laplacer.placers.options.spending import Run, Spending
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.plan import Progress
from laplacer.problem.replication import Reduction
from laplacer.search.contiguous import score_contiguous
from laplacer.search.fitting import refuse_if_nothing_fits
from laplacer.search.heft import score_heft
from laplacer.search.tracker import Search

_MOST_OPS_FOR_HEFT = 10_000
_TUNING_SHARE, _TUNING_EVALUATIONS = 0.04, 8  # kept back from the placer, for choosing the reduction


class _Found(NamedTuple):
    step_time: float
    plan: Callable[[], Plan]  # made only for the winner


@dataclass(eq=False)
class Trial:
    shape: Shape
    simulator: Simulator  # of one replica
    replicas: Replicas | None  # None where there is just one
    rank: tuple[float, float] = (math.inf, math.inf)  # the overflow and the step time so far
    probe: Plan | None = None
    placed: Plan | None = None  # the placer's last plan


class Trials(Spending):
    """If `is_open`, any plan may win. If not, the placer's plans replace even better probes."""

    def __init__(self, graph: Graph, cluster: Cluster, budget: Budget, is_open: bool) -> None:
        super().__init__(budget)
        self.graph, self.cluster, self.is_open, self._keeps_probes = graph, cluster, is_open, True
        self.best: dict[str, _Found] = {}  # by kind of shape
        self.curve: list[Progress] = []
        self.probes: list[dict[str, Any]] = []
        self.refusals: list[tuple[int, LaplacerError]] = []  # the lowest number says most

    @property
    def step_time(self) -> float:
        return min((found.step_time for found in self.best.values()), default=math.inf)

    def open(self, shape: Shape) -> Trial | None:
        """None if counting bytes, or a pin, rules the shape out."""
        try:
            if shape.kind == "placement":
                trial = Trial(shape, Simulator(self.graph, self.cluster, shape.microbatches), None)
            else:
                replicas = Replicas(self.graph, self.cluster, shape.layout, shape.microbatches)
                trial = Trial(shape, replicas.simulator, replicas)
            refuse_if_nothing_fits(trial.simulator)
        except LaplacerError as error:
            self.refusals.append((len(shape.layout), error))
            return None
        return trial

    def probe(self, trial: Trial, share: float) -> None:
        """A quick plan. For replicas of one device it is final: there is nothing to place."""
        search, shape = self.new_probe(trial.simulator, share), trial.shape
        score_contiguous(search, shortlist=1)
        is_final, split = shape.kind == "data_parallel", search.incumbent
        if not (is_final or search.exhausted or trial.simulator.graph.num_ops > _MOST_OPS_FOR_HEFT):
            score_heft(search)  # stages alone would undersell a graph with parallel branches
        self.evaluations += search.evaluations
        trial.rank = search.incumbent.rank
        if search.fits:
            trial.probe = search.plan(
                "single" if is_final else "contiguous" if search.best is split else "heft"
            )
            trial.rank = 0.0, self.offer(trial, trial.probe, thorough=is_final)
        self.probes.append(
            {
                "replicas": len(shape.layout),
                "first_replica": shape.layout[0].tolist(),
                "microbatches": shape.microbatches,
                "step_time": trial.rank[1] if search.fits else None,
            }
        )

    def search(self, trial: Trial, run: Run, seconds: float, evaluations: float, thorough: bool) -> float:
        """Run the placer within these limits, and return the step time; infinity if nothing fitted."""
        if trial.replicas and thorough:
            seconds *= 1 - _TUNING_SHARE
            evaluations = max(evaluations - _TUNING_EVALUATIONS, evaluations / 2)
        budget = self.part(seconds, evaluations)
        start = partial(_resume, trial.placed) if trial.placed else None
        try:
            own = trial.placed = run(trial.simulator, budget, start)
        except NoFitError as error:
            self.evaluations += budget.evaluations or 0
            self.refusals.append((0, error))
            return math.inf
        self.evaluations += own.evaluations
        if self._keeps_probes and not self.is_open:
            self.best, self.curve, self._keeps_probes = {}, [], False
        step_time = self.offer(trial, own, thorough and not own.interrupted)
        if own.interrupted:
            raise KeyboardInterrupt
        return step_time

    def offer(self, trial: Trial, own: Plan, thorough: bool) -> float:
        """The step time of all replicas of `own`. Its first reduction completes the placer's evaluation."""
        found, replicas, kind = _Found(own.step_time, lambda: own), trial.replicas, trial.shape.kind
        if replicas:
            options = _options(replicas, own)
            scored = [(replicas.step(*(option := next(options))).step_time, option)]
            while thorough and not self.is_spent() and (other := next(options, None)):
                self.evaluations += 1
                scored.append((replicas.step(*other).step_time, other))
            seconds, option = min(scored, key=lambda entry: entry[0])
            found = _Found(seconds, partial(_whole_plan, own, replicas, *option))
        if found.step_time < self.step_time:
            self.curve.append(Progress(self.seconds, self.evaluations, found.step_time))
        if kind not in self.best or found.step_time < self.best[kind].step_time:
            self.best[kind] = found
        return found.step_time

    def plan(self, interrupted: bool) -> Plan:
        if not self.best:
            raise min(self.refusals, key=lambda pair: pair[0])[1]
        plan = min(self.best.values(), key=lambda found: found.step_time).plan()
        details = {**plan.details, "replica_probes": self.probes}
        if self.is_open:
            details["best_by_kind"] = {kind: found.step_time for kind, found in self.best.items()}
        return replace(
            plan,
            search_seconds=self.seconds,
            evaluations=self.evaluations,
            interrupted=interrupted,
            curve=self.curve,
            details=details,
        )


def _resume(plan: Plan, search: Search) -> None:
    search.score(*plan.resolve(search.model.graph))


def _options(replicas: Replicas, own: Plan) -> Iterator[tuple[Timeline, Reduction]]:
    """Every reduction, then the default order: the placer did not know that late gradients cost time."""
    simulator = replicas.simulator
    assignment, order = own.resolve(simulator.graph)
    alone = simulator.timeline(assignment, order)
    yield from ((alone, reduction) for reduction in replicas.reductions(alone))
    if (order != simulator.order).any() and simulator.fits(assignment[None])[0]:
        usual = simulator.timeline(assignment)
        yield usual, next(replicas.reductions(usual))


def _whole_plan(own: Plan, replicas: Replicas, alone: Timeline, reduction: Reduction) -> Plan:
    plan = replicas.plan(alone, reduction)
    return replace(plan, placer=own.placer, details={**own.details, **plan.details})

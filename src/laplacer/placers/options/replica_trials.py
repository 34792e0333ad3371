"""Trying shapes of replicas out of one budget, and keeping the best plan of each kind."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from laplacer.cost import Simulator, Timeline
from laplacer.cost.replicas import Replicas
from laplacer.cost.replicas.gradients import HasTime
from laplacer.cost.replicas.step import ReplicaStep
from laplacer.errors import LaplacerError, NoFitError
from laplacer.placers.budget import Budget
from laplacer.placers.options.probing import Found, probe
from laplacer.placers.options.replica_shapes import Shape
from laplacer.placers.options.spending import RunPlacer, Spending, with_untried
from laplacer.placers.protocol import closing_seconds
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.plan import Progress
from laplacer.problem.plan_summary import UNTRIED
from laplacer.problem.replication import Reduction
from laplacer.search.fitting import refuse_if_nothing_fits
from laplacer.search.tracker import BRIEF, Search

_MOST_OPS_FOR_HEFT = 10_000
_TUNING_SHARE, _TUNING_EVALUATIONS = 0.04, 8  # kept back from the placer, for choosing the reduction


@dataclass(eq=False)
class Trial:
    shape: Shape
    simulator: Simulator  # of one replica
    replicas: Replicas | None  # None where there is just one
    rank: tuple[float, float] = (math.inf, math.inf)  # the overflow and the step time so far
    probe: Plan | None = None
    placed: Plan | None = None  # the placer's last plan
    step_seconds: float = 0.0  # what simulating all replicas took


class Trials(Spending):
    """If `is_open`, any plan may win. If not, a placer that had its time replaces even better probes."""

    def __init__(self, graph: Graph, cluster: Cluster, budget: Budget, is_open: bool) -> None:
        super().__init__(budget)
        self.graph, self.cluster, self.is_open, self._keeps_probes = graph, cluster, is_open, True
        self.best: dict[str, Found] = {}  # by kind of shape
        self.curve: list[Progress] = []
        self.probes: list[dict[str, Any]] = []
        self.refusals: list[tuple[int, LaplacerError]] = []  # the lowest number says most
        self.alone: Found | None = None  # everything on one device, if that may win and fits
        self.untried: dict[str, None] = {}  # what the budget did not allow, in words

    @property
    def step_time(self) -> float:
        return min((found.step_time for found in self.best.values()), default=math.inf)

    def has_time_to_probe(self, shape: Shape, share: float) -> bool:
        """By a rough estimate of building the shape's models and making a plan on them."""
        replicas, dp_groups = shape.layout.shape
        ops = shape.microbatches * (self.graph.num_ops + len(self.graph.read_op))
        return self.has_time_for(2e-6 * ops + 1e-6 * dp_groups**2 * (replicas > 1), share)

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
        shape, is_final = trial.shape, trial.shape.kind == "data_parallel"
        search = self.new_probe(trial.simulator, 1.0 if is_final else share)
        method = probe(search, not is_final and trial.simulator.graph.num_ops <= _MOST_OPS_FOR_HEFT)
        self.evaluations += search.evaluations
        trial.rank = search.incumbent.rank
        if search.fits:
            trial.probe = search.plan("single" if is_final else method)
            trial.rank = 0.0, self.offer(trial, trial.probe, is_final, share)
        self.probes.append(
            {
                "replicas": len(shape.layout),
                "first_replica": shape.layout[0].tolist(),
                "microbatches": shape.microbatches,
                "step_time": trial.rank[1] if search.fits else None,
            }
        )

    def search(
        self, trial: Trial, run: RunPlacer, seconds: float, evaluations: float, thorough: bool
    ) -> float:
        """Run the placer within these limits, and return the step time; infinity if nothing fitted."""
        if trial.replicas and thorough:
            seconds *= 1 - _TUNING_SHARE
            evaluations = max(evaluations - _TUNING_EVALUATIONS, evaluations / 2)
        if trial.replicas:
            after = trial.step_seconds + closing_seconds(trial.simulator.graph, self.cluster)
            seconds = max(seconds - after, seconds / 2)
        budget = self.part(seconds, evaluations)
        start = partial(_resume, trial.placed) if trial.placed else None
        try:
            own = trial.placed = run(trial.simulator, budget, start)
        except NoFitError as error:
            self.evaluations += budget.evaluations or 0
            self.refusals.append((0, error))
            return math.inf
        self.evaluations += own.evaluations
        try:
            step_time = self.offer(trial, own, thorough and not own.interrupted)
        except KeyboardInterrupt:  # the placer's plan is worth one more simulation
            self.offer(trial, own, thorough=False)
            raise
        if own.interrupted:
            raise KeyboardInterrupt
        return step_time

    def offer(self, trial: Trial, own: Plan, thorough: bool, share: float = 1.0) -> float:
        """The step time of all replicas of `own`; infinity if there is no time to simulate them."""
        kind = trial.shape.kind
        found = (
            self._replicated(trial, trial.replicas, own, thorough, share)
            if trial.replicas
            else Found(own.step_time, lambda: own)
        )
        if found is None:
            self.untried["every plan of one replica on all replicas"] = None
            return math.inf
        if own is trial.placed:
            self.untried |= dict.fromkeys(own.details.get(UNTRIED, ()))
            if self._keeps_probes and not self.is_open and UNTRIED not in own.details:
                self.best, self.curve, self._keeps_probes = {}, [], False
        if found.step_time < self.step_time:
            self.curve.append(Progress(self.seconds, self.evaluations, found.step_time))
        if kind not in self.best or found.step_time < self.best[kind].step_time:
            self.best[kind] = found
        return found.step_time

    def _replicated(
        self, trial: Trial, replicas: Replicas, own: Plan, thorough: bool, share: float
    ) -> Found | None:
        """With the best reduction tried. The first one completes the placer's evaluation."""
        scored: list[Found] = []
        for alone, reduction in _options(replicas, own, partial(self._has_time_to_reduce, share)):
            if (self.best or self.alone) and not self.has_time_for(replicas.step_seconds(alone)):
                break
            began, self.evaluations = self.seconds, self.evaluations + bool(scored)
            step = replicas.step(alone, reduction)
            trial.step_seconds = self.seconds - began
            scored.append(Found(step.step_time, partial(_whole_plan, own, replicas, alone, reduction, step)))
            if not thorough or self.is_spent() or not self.has_time_for(trial.step_seconds):
                break
        return min(scored, key=lambda found: found.step_time, default=None)

    def _has_time_to_reduce(self, share: float, seconds: float) -> bool:
        """Half of the time is left for other reductions and shapes."""
        if not (has_time := seconds <= BRIEF or self.has_time_for(2 * seconds, share)):
            self.untried["every way to reduce the gradients"] = None
        return has_time

    def plan(self, interrupted: bool) -> Plan:
        if self.alone and self.alone.step_time * (1 + 1e-9) < self.step_time:
            self.best["placement"], self.evaluations = self.alone, max(self.evaluations, 1)
            self.curve.append(Progress(self.seconds, self.evaluations, self.alone.step_time))
        if not self.best:
            raise min(self.refusals, key=lambda pair: pair[0])[1]
        plan = min(self.best.values(), key=lambda found: found.step_time).plan()
        details = {**plan.details, "replica_probes": self.probes}
        if self.is_open:
            details["best_by_kind"] = {kind: found.step_time for kind, found in self.best.items()}
        plan = replace(
            plan,
            search_seconds=self.seconds,
            evaluations=self.evaluations,
            interrupted=interrupted,
            curve=self.curve,
            details=details,
        )
        return with_untried(plan, *self.untried)


def _resume(plan: Plan, search: Search) -> None:
    search.score(*plan.resolve(search.model.graph))


def _options(replicas: Replicas, own: Plan, has_time: HasTime) -> Iterator[tuple[Timeline, Reduction]]:
    """Every reduction, then the default order: the placer did not know that late gradients cost time."""
    simulator = replicas.simulator
    assignment, order = own.resolve(simulator.graph)
    alone = simulator.timeline(assignment, order)
    yield from ((alone, reduction) for reduction in replicas.reductions(alone, has_time))
    if (order != simulator.order).any() and simulator.fits(assignment[None])[0]:
        usual = simulator.timeline(assignment)
        yield usual, next(replicas.reductions(usual, has_time))


def _whole_plan(
    own: Plan, replicas: Replicas, alone: Timeline, reduction: Reduction, step: ReplicaStep
) -> Plan:
    plan = replicas.plan(alone, reduction, step)
    return replace(plan, placer=own.placer, details={**own.details, **plan.details})

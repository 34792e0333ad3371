"""Trying one set of choices after another, out of one budget."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from laplacer.cost.step_model import Build, StepModel
from laplacer.cost.tasks import TimedTasks
from laplacer.errors import LaplacerError, NoFitError
from laplacer.lowering import Choices
from laplacer.placers.budget import Budget
from laplacer.placers.choices.probing import one_device, probe
from laplacer.placers.choices.prospects import Prospect
from laplacer.placers.choices.reductions import ReductionTuner
from laplacer.placers.choices.request import Request
from laplacer.placers.choices.results import Found, Results
from laplacer.placers.choices.spending import RunPlacer, Spending
from laplacer.placers.protocol import closing_seconds
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.arrays import ints
from laplacer.problem.plan import Progress
from laplacer.problem.plan_summary import UNTRIED
from laplacer.search.fitting import refuse_if_nothing_fits
from laplacer.search.room import about_equal
from laplacer.search.tracker import Search

_TUNING_SHARE, _TUNING_EVALUATIONS = 0.04, 8  # kept back from the placer, for choosing the reduction


@dataclass(eq=False)
class Trial:
    prospect: Prospect
    step: StepModel
    rank: tuple[float, float] = (math.inf, math.inf)  # the overflow and the step time of its probe
    probe: Search | None = None  # if that fits
    placed: Plan | None = None  # the placer's last plan, for one replica


class Trials(Spending):
    def __init__(
        self, graph: Graph, cluster: Cluster, request: Request, build: Build, budget: Budget
    ) -> None:
        super().__init__(budget)
        self.graph, self.cluster, self.request, self._build = graph.whole, cluster, request, build
        self.results = Results(probes_may_win=request.replicas is None)
        self.probes: list[dict[str, Any]] = []
        self._tuner = ReductionTuner(self, self.results)
        self._placer_untried: list[str] = []  # what the budget did not allow in the placer's last run
        self._refusals: list[tuple[tuple[int, int], LaplacerError]] = []  # the lowest key is reported
        self._ruled_out: set[object] = set()  # families whose state alone is too large
        self._placer_gave_up = False

    @cached_property
    def whole(self) -> StepModel:
        """The model of a step with the batch unsplit."""
        return StepModel(self.graph, self.cluster, self.request.choices(), self._build)

    def _step_model(self, choices: Choices) -> StepModel:
        if choices.replica_devices is not None:
            return StepModel(self.graph, self.cluster, choices, whole=self.whole.evaluator)
        return (
            self.whole
            if choices.microbatches == 1
            else StepModel(self.graph, self.cluster, choices, self._build)
        )

    def try_one_device(self) -> None:
        self.results.alone = one_device(
            self._step_model(self.request.choices(self.request.microbatches or 1))
        )

    def has_time_to_probe(self, prospect: Prospect, share: float) -> bool:
        """Whether there is time to build its cost model and make a plan, by a rough estimate."""
        count, grid = prospect.choices.microbatches, prospect.choices.replica_devices
        links = 0 if grid is None else grid.shape[1] ** 2
        return self.has_time_for(
            2e-6 * count * (self.graph.num_ops + len(self.graph.read_op)) + 1e-6 * links, share
        )

    def is_ruled_out(self, prospect: Prospect) -> bool:
        return prospect.family in self._ruled_out

    def open(self, prospect: Prospect) -> Trial | None:
        """Begin a trial of these choices. Returns None if counting bytes, or a pin, rules them out."""
        choices, step = prospect.choices, None
        try:
            step = self._step_model(choices)
            refuse_if_nothing_fits(step.evaluator)
        except LaplacerError as error:
            if step is None and choices.replicas == 1:  # the fault is the problem's or the cost model's
                raise
            if step is None or step.evaluator.tables.state.sum() > step.lowered.cluster.memory.sum():
                self._ruled_out.add(prospect.family)
            self._refusals.append(((choices.replicas, -choices.microbatches), error))
            return None
        return Trial(prospect, step)

    def probe(self, trial: Trial, share: float) -> None:
        """A quick plan. For replicas of one device it is final: there is nothing to place."""
        choices, is_final = trial.prospect.choices, trial.prospect.kind == "data_parallel"
        search = self.new_probe(trial.step.model, 1.0 if is_final else share)
        probe(search)
        self.evaluations += search.evaluations
        trial.rank = search.incumbent.rank
        if search.fits:
            trial.probe = search
            trial.rank = 0.0, self._add_probe(trial, search, thorough=is_final, share=share)
        grid = choices.replica_devices
        self.probes.append(
            {
                "replicas": choices.replicas,
                "first_replica": list(range(self.cluster.num_devices)) if grid is None else grid[0].tolist(),
                "microbatches": choices.microbatches,
                "step_time": trial.rank[1] if search.fits else None,
            }
        )

    def tune_probe(self, trial: Trial) -> None:
        """Choose the best reduction for its probe."""
        if trial.probe and trial.step.is_replicated and not self.is_spent():
            self._add_probe(trial, trial.probe, thorough=True, share=1.0)

    def _add_probe(self, trial: Trial, search: Search, thorough: bool, share: float) -> float:
        step, best, is_final = trial.step, search.incumbent, trial.prospect.kind == "data_parallel"
        timed = None
        if step.is_replicated:
            timed = self._tuner.best(step, ints(best.assignment), ints(best.order), thorough, share)
        own = Found(best.step_time, partial(search.plan, "single" if is_final else "probe"))
        return self._add(trial, own, timed, None, is_probe=not is_final)

    def run(self, trial: Trial, run: RunPlacer, seconds: float, evaluations: float, thorough: bool) -> float:
        """Run the placer within these limits, and return the step time; infinity if nothing fitted."""
        step, before = trial.step, Progress(self.seconds, self.evaluations, 0.0)
        if step.is_replicated and thorough:
            seconds *= 1 - _TUNING_SHARE
            evaluations = max(evaluations - _TUNING_EVALUATIONS, evaluations / 2)
        if step.is_replicated or step.lowered.keeps_order:  # its plan is then made a second time
            after = self._tuner.timing_seconds + 2 * closing_seconds(step.lowered.graph, self.cluster)
            seconds = max(seconds - after, seconds / 2)
        budget = self.part(seconds, evaluations)
        start = partial(_resume, trial.placed) if trial.placed else None
        try:
            own = trial.placed = run(step.model, budget, start)
        except NoFitError as error:
            self.evaluations += budget.evaluations or 0
            self._refusals.append(((0, -len(self._refusals)), error))
            # A search keeps up to half of its seconds for making the plan.
            self._placer_gave_up = self.left()[0] > (budget.seconds or 0) / 2
            return math.inf
        self.evaluations += own.evaluations
        try:
            step_time = self._add_placed(trial, own, before, thorough and not own.interrupted)
        except KeyboardInterrupt:  # the placer's plan is worth one more simulation
            self._add_placed(trial, own, before, thorough=False)
            raise
        if own.interrupted:
            raise KeyboardInterrupt
        return step_time

    def _add_placed(self, trial: Trial, own: Plan, before: Progress, thorough: bool) -> float:
        step, timed = trial.step, None
        if step.is_replicated:
            timed = self._tuner.best(step, *own.resolve(step.lowered.graph), thorough, 1.0)
        curve = [Progress(at + before.seconds, n + before.evaluations, time) for at, n, time in own.curve]
        step_time = self._add(trial, Found(own.step_time, lambda: own), timed, curve, is_probe=False)
        self.results.margin = about_equal(step.evaluator)
        self._placer_untried = list(own.details.get(UNTRIED, ()))
        self.results.placer_has_finished |= step_time < math.inf and not self._placer_untried
        return step_time

    def _add(
        self, trial: Trial, own: Found, timed: TimedTasks | None, curve: list[Progress] | None, is_probe: bool
    ) -> float:
        """`own` is one replica's plan. If there are several, `timed` has them all, unless time ran out."""
        if trial.step.is_replicated and timed is None:
            self.untried["every plan of one replica on all replicas"] = None
            return math.inf
        step, step_time = trial.step, (timed or own).step_time
        if timed or curve is None:
            curve = [Progress(self.seconds, self.evaluations, step_time)]
        self.results.add(
            trial.prospect.kind, Found(step_time, lambda: step.completed(own.plan(), timed)), curve, is_probe
        )
        return step_time

    def plan(self, interrupted: bool) -> Plan:
        results, best = self.results, self.results.best_by_kind()
        # With only micro-batches to choose, a placer that had its time and failed gets no probe's credit.
        has_failed = self.request.replicas == 1 and self._placer_gave_up and not results.placer_has_finished
        if not best or (has_failed and not results.alone):
            raise min(self._refusals, key=lambda pair: pair[0])[1]
        winner = min(best.values(), key=lambda found: found.step_time)
        plan, seconds = winner.plan(), self.seconds
        evaluations = max(self.evaluations, int(winner is results.alone))
        return replace(
            plan,
            search_seconds=seconds,
            evaluations=evaluations,
            interrupted=interrupted or plan.interrupted,
            curve=results.curve(Progress(seconds, evaluations, plan.step_time)),
            details={**plan.details, **self._details(plan, best)},
        )

    def _details(self, plan: Plan, best: dict[str, Found]) -> dict[str, Any]:
        details: dict[str, Any] = {}
        if self.request.replicas != 1:
            details["replica_probes"] = self.probes
        elif self.request.microbatches is None:
            details["microbatch_probes"] = {str(one["microbatches"]): one["step_time"] for one in self.probes}
        if self.request.replicas is None:
            details["best_by_kind"] = {kind: found.step_time for kind, found in best.items()}
        if untried := [*self.untried, *self._placer_untried, *plan.details.get(UNTRIED, ())]:
            details[UNTRIED] = list(dict.fromkeys(untried))
        return details


def _resume(plan: Plan, search: Search) -> None:
    search.score(*plan.resolve(search.evaluator.graph))

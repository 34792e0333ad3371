"""`replicas=`: quick contiguous plans compare the shapes, and the placer searches the best of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from laplacer.cost import CostModel, Simulator
from laplacer.cost.compiled import thread_limit
from laplacer.cost.replicas import Replicas, check_replicas, check_stream_model
from laplacer.errors import LaplacerError, NoFitError
from laplacer.placers.budget import Budget
from laplacer.placers.replica_shapes import Shape, shapes
from laplacer.problem import Cluster, Graph, Plan
from laplacer.problem.plan import Progress
from laplacer.search import clock
from laplacer.search.contiguous import score_contiguous
from laplacer.search.tracker import Search, refuse_if_nothing_fits

_PROBE_SHARE, _RESCUE_SHARE = 0.3, 0.6  # of the budget; the second holds while nothing fits
_MOST_MICROBATCHES, _MOST_OPS = 64, 200_000  # likewise lifted while nothing fits
_MOST_PROBES = 96
_TUNING_SHARE, _TUNING_EVALUATIONS = 0.05, 12  # kept back from the placer, for choosing the reduction
_LEAST_WEIGHT = 0.1  # of a finalist, which is (the best finalist's probe / its own) ** 4


class _Found(NamedTuple):
    step_time: float
    plan: Callable[[], Plan]


@dataclass
class _Trial:
    shape: Shape
    simulator: Simulator  # of one replica
    replicas: Replicas | None  # None where there is just one
    rank: tuple[float, float] = (math.inf, math.inf)  # the probe's overflow and step time
    probe: Plan | None = None


def is_auto(count: object) -> bool:
    return isinstance(count, str) and count.casefold() == "auto"


def place_replicas(
    model: CostModel,
    run: Callable[[CostModel, Budget], Plan],
    budget: Budget,
    replicas: Any,
    microbatches: Any,
) -> Plan:
    """Each count is a number or "auto". `run` is the placer, which only ever sees one replica."""
    graph, cluster = model.graph, model.cluster
    split = None if is_auto(microbatches) else graph.split_batch(microbatches).microbatches
    count = None if is_auto(replicas) else check_replicas(graph, cluster, replicas, split or 1)
    whole = check_stream_model(model)
    planner, interrupted = _Planner(graph, cluster, budget, is_open=count is None), False
    token = thread_limit.set(budget.threads or thread_limit.get())
    try:
        planner.probe_all(shapes(whole, count, split))
        planner.search_finalists(run)
    except KeyboardInterrupt:
        if not planner.best:
            raise
        interrupted = True
    finally:
        thread_limit.reset(token)
    return planner.plan(interrupted)


class _Planner:
    def __init__(self, graph: Graph, cluster: Cluster, budget: Budget, is_open: bool) -> None:
        self.graph, self.cluster, self.budget, self.is_open = graph, cluster, budget, is_open
        self.began, self.evaluations = clock.now(), 0
        self.leaders: dict[str, _Trial] = {}  # by kind of shape, as is `best`
        self.best: dict[str, _Found] = {}
        self.curve: list[Progress] = []
        self.probes: list[dict[str, Any]] = []
        self.refusals: list[tuple[int, LaplacerError]] = []  # the lowest number says most

    @property
    def step_time(self) -> float:
        return min((found.step_time for found in self.best.values()), default=math.inf)

    def _left(self, share: float = 1.0) -> tuple[float, float]:
        """The seconds and evaluations that remain of this share of the budget."""
        seconds, evaluations = self.budget.seconds or math.inf, self.budget.evaluations or math.inf
        return share * seconds - (clock.now() - self.began), share * evaluations - self.evaluations

    def _is_spent(self, share: float = 1.0) -> bool:
        seconds, evaluations = self._left(share)
        return seconds <= 0 or evaluations < 1

    def _budget(self, seconds: float, evaluations: float) -> Budget:
        return replace(
            self.budget,
            seconds=self.budget.seconds and max(seconds, 1e-6),
            evaluations=self.budget.evaluations and max(int(evaluations), 1),
        )

    def probe_all(self, ranked: list[Shape]) -> None:
        """The widest data parallelism and the likeliest placement go first, so they are never missed."""
        plain = sorted((s for s in ranked if s.kind == "data_parallel"), key=lambda s: -len(s.layout))
        firsts = [
            *plain[:1],
            *islice((s for s in ranked if s.kind == "placement" and not self._is_large(s)), 1),
        ]
        settled = set()  # replicas of one device gain only memory from more micro-batches
        for shape in [*firsts, *(s for s in ranked if not any(s is first for first in firsts))]:
            share = 1.0 if any(shape is s for s in firsts) else _PROBE_SHARE if self.best else _RESCUE_SHARE
            if self.leaders and (self._is_spent(share) or len(self.probes) == _MOST_PROBES):
                break
            is_hopeless = shape.floor >= self.step_time and share < 1
            if is_hopeless or (self.best and self._is_large(shape)) or shape.layout.shape in settled:
                continue
            try:
                trial = self._trial(shape)
            except LaplacerError as error:
                self.refusals.append((len(shape.layout), error))
                continue
            if shape.kind == "data_parallel" or (len(ranked) > 1 and self._left(_RESCUE_SHARE)[1] >= 1):
                self._probe(trial, min(share, _RESCUE_SHARE))
            if shape.kind == "data_parallel" and trial.probe:
                settled.add(shape.layout.shape)
            if shape.kind not in self.leaders or trial.rank < self.leaders[shape.kind].rank:
                self.leaders[shape.kind] = trial

    def _is_large(self, shape: Shape) -> bool:
        count = shape.microbatches
        return count > 1 and (count > _MOST_MICROBATCHES or count * self.graph.num_ops > _MOST_OPS)

    def _trial(self, shape: Shape) -> _Trial:
        if shape.kind == "placement":
            trial = _Trial(shape, Simulator(self.graph, self.cluster, shape.microbatches), None)
        else:
            replicas = Replicas(self.graph, self.cluster, shape.layout, shape.microbatches)
            trial = _Trial(shape, replicas.simulator, replicas)
        refuse_if_nothing_fits(trial.simulator)
        return trial

    def _probe(self, trial: _Trial, share: float) -> None:
        budget, shape = self._budget(*self._left(share)), trial.shape
        search = Search(trial.simulator, 0, budget.seconds, budget.evaluations)
        score_contiguous(search, orders=1)
        self.evaluations += search.evaluations
        trial.rank = search.incumbent.rank
        if search.fits:
            is_final = shape.kind == "data_parallel"
            trial.probe = search.plan("single" if is_final else "contiguous")
            trial.rank = 0.0, self._offer(trial, trial.probe, thorough=is_final)
        entry = {"replica_devices": shape.layout[:2].tolist(), "replicas": len(shape.layout)}
        self.probes.append(
            entry | {"microbatches": shape.microbatches, "step_time": trial.rank[1] if search.fits else None}
        )

    def _offer(self, trial: _Trial, own: Plan, thorough: bool) -> float:
        """The step time of all replicas of `own`, which the placer has already paid one evaluation for.

        `thorough` tries every reduction, and also the default order: the placer did not know that
        a gradient which it puts off can no longer be reduced behind the backward pass.
        """
        found, replicas = _Found(own.step_time, lambda: own), trial.replicas
        if replicas:
            (assignment, order), simulator = own.resolve(trial.simulator.graph), trial.simulator
            alone = simulator.timeline(assignment, order)
            options = ((alone, reduction) for reduction in replicas.reductions(alone))
            scored = [(replicas.step(*(first := next(options))).step_time, *first)]
            while thorough and not self._is_spent() and (option := next(options, None)):
                self.evaluations += 1
                scored.append((replicas.step(*option).step_time, *option))
            if thorough and (order != simulator.order).any() and not self._is_spent():
                self.evaluations += 1
                if simulator.fits(assignment[None])[0]:
                    usual = simulator.timeline(assignment)
                    option = usual, next(replicas.reductions(usual))
                    scored.append((replicas.step(*option).step_time, *option))
            seconds, *best = min(scored, key=lambda entry: entry[0])
            found = _Found(seconds, partial(_whole_plan, own, replicas, *best))
        if found.step_time < self.step_time:
            self.curve.append(Progress(clock.now() - self.began, self.evaluations, found.step_time))
        if trial.shape.kind not in self.best or found.step_time < self.best[trial.shape.kind].step_time:
            self.best[trial.shape.kind] = found
        return found.step_time

    def search_finalists(self, run: Callable[[CostModel, Budget], Plan]) -> None:
        """The best shape of each kind shares what is left of the budget, by how near its probe came."""
        trials = sorted(self.leaders.values(), key=lambda trial: trial.rank)
        trials = [t for t in trials if not (t.shape.kind == "data_parallel" and t.probe)]
        if self.is_open:
            trials = [trial for trial in trials if trial.simulator.bound < self.step_time]
        weights = [(trials[0].rank[1] / t.rank[1]) ** 4 if t.probe and t.rank[1] else 1.0 for t in trials]
        finalists = [pair for pair in zip(trials, weights, strict=True) if pair[1] >= _LEAST_WEIGHT]
        for place, (trial, weight) in enumerate(finalists):
            if self.is_open and trial.probe and trial.replicas:
                self._offer(trial, trial.probe, thorough=True)
            if self.is_open and self.best and self._is_spent():
                return
            share = weight / sum(later for _, later in finalists[place:])
            self._search(trial, run, *(share * amount for amount in self._left()))

    def _search(self, trial: _Trial, run: Callable[..., Plan], seconds: float, evaluations: float) -> None:
        if trial.replicas:
            seconds, evaluations = (
                seconds * (1 - _TUNING_SHARE),
                max(evaluations - _TUNING_EVALUATIONS, evaluations / 2),
            )
        try:
            own = run(trial.simulator, self._budget(seconds, evaluations))
        except NoFitError as error:
            self.evaluations += self._budget(seconds, evaluations).evaluations or 0
            self.refusals.append((0, error))
            return
        self.evaluations += own.evaluations
        if not self.is_open:  # the plan asked for is the placer's, even where a probe did better
            self.best.clear()
            self.curve.clear()
        self._offer(trial, own, thorough=not own.interrupted)
        if own.interrupted:
            raise KeyboardInterrupt

    def plan(self, interrupted: bool) -> Plan:
        if not self.best:
            raise min(self.refusals, key=lambda pair: pair[0])[1]
        plan = min(self.best.values(), key=lambda found: found.step_time).plan()
        details = {**plan.details, "replica_probes": self.probes}
        if self.is_open:
            details["best_by_kind"] = {kind: found.step_time for kind, found in self.best.items()}
        effort = {"search_seconds": clock.now() - self.began, "evaluations": self.evaluations}
        return replace(plan, curve=self.curve, details=details, interrupted=interrupted, **effort)


def _whole_plan(own: Plan, replicas: Replicas, *choice: Any) -> Plan:
    plan = replicas.plan(*choice)
    return replace(plan, placer=own.placer, details={**own.details, **plan.details})

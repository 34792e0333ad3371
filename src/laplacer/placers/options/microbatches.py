"""`microbatches="auto"`: quick plans at a few counts, paid for from the placer's budget."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from laplacer.cost.model import CostModel
from laplacer.errors import NoFitError
from laplacer.placers.budget import Budget
from laplacer.placers.options.batch_splits import most_parts
from laplacer.placers.options.probing import Found, one_device, probe
from laplacer.placers.options.spending import RESCUE_SHARE, RunPlacer, Spending, is_large, with_untried
from laplacer.placers.protocol import despite_interrupt
from laplacer.problem import Graph, Plan
from laplacer.problem.graph import MAX_OPS
from laplacer.problem.plan import Progress
from laplacer.problem.plan_summary import UNTRIED
from laplacer.search.fitting import refuse_if_nothing_fits
from laplacer.search.tracker import Search

_WORTHWHILE = 0.95  # a larger count must cut the step time to this share
_BUDGET_SHARE = 0.25
_MOST = 1024
_step_time = attrgetter("step_time")


def place_with_best_count(
    graph: Graph, build: Callable[[Graph], CostModel], run: RunPlacer, budget: Budget
) -> Plan:
    """Probe, then `run` the chosen count's model on what is left of the budget."""
    probes = _Probes(budget)
    try:
        model = probes.choose(graph.whole, build)
    except KeyboardInterrupt:
        if probes.chosen is None or not probes.chosen.fits:
            raise
        plan = probes.chosen.plan("probe", interrupted=True)
        return replace(plan, search_seconds=probes.seconds, evaluations=probes.evaluations)
    plan = probes.spend_rest(partial(_place_or_fall_back, probes, model, run))
    plan = replace(plan, details={**plan.details, "microbatch_probes": probes.step_times})
    return with_untried(plan, f"{probes.untried} or more micro-batches") if probes.untried else plan


def _place_or_fall_back(probes: "_Probes", model: CostModel, run: RunPlacer, budget: Budget) -> Plan:
    """The placer's plan, unless one device is faster, or the placer had no time to catch up with a probe."""
    chosen, rivals = probes.chosen, [probes.alone] if probes.alone else []
    probed = (
        [Found(chosen.incumbent.step_time, partial(chosen.plan, "probe"))] if chosen and chosen.fits else []
    )
    try:
        plan = run(model, budget, None)
    except KeyboardInterrupt:
        if not rivals + probed:
            raise
        return _instead(min(rivals + probed, key=_step_time), evaluations=0, interrupted=True)
    except NoFitError:
        is_late = probes.left()[0] <= (budget.seconds or 0) / 2  # a search keeps up to half for its plan
        if not (rivals or (probed and is_late)):
            raise
        return _instead(min(rivals + probed, key=_step_time), evaluations=budget.evaluations or 0)
    untried = {UNTRIED: plan.details[UNTRIED]} if UNTRIED in plan.details else {}
    best = min(rivals + probed if untried else rivals, key=_step_time, default=None)
    if best is None or plan.step_time <= best.step_time * (1 + 1e-9):
        return plan
    return _instead(best, evaluations=plan.evaluations, interrupted=plan.interrupted, details=untried)


def _instead(found: Found, **fields: Any) -> Plan:
    curve = [Progress(0.0, 0, found.step_time)]
    return despite_interrupt(lambda: replace(found.plan(), curve=curve, **fields))


def counts_to_try(graph: Graph) -> Iterator[int]:
    """1, then each first divisor of the batch that doubles the last, and the largest divisor allowed."""
    limit = int(min(_MOST, MAX_OPS // graph.num_ops, most_parts(graph)))
    divisors = [count for count in range(1, limit + 1) if (graph.batch_size or _MOST) % count == 0]
    last = 0
    for count in divisors:
        if count >= 2 * last or count == divisors[-1]:
            yield (last := count)


class _Probes(Spending):
    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self.step_times: dict[str, float | None] = {}  # by count; None where the probe did not fit
        self.chosen: Search | None = None
        self.alone: Found | None = None
        self.untried = 0  # the count at which the budget ended the probing, if it did

    def choose(self, graph: Graph, build: Callable[[Graph], CostModel]) -> CostModel:
        """Go up until two counts in a row gain too little. Counts that provably cannot fit cost nothing."""
        refusal, misses = None, 0
        for count in counts_to_try(graph):
            fits = self.chosen is not None and self.chosen.fits
            share = _BUDGET_SHARE if fits else RESCUE_SHARE
            seconds, evaluations = self.left(share)
            # A probe takes about as long as all before it, since each doubles the ops.
            is_spent = evaluations < 1 or seconds < self.seconds
            is_enough = fits and (misses == 2 or is_large(graph.num_ops, count))
            if self.chosen is not None and (is_spent or is_enough):
                self.untried = 0 if is_enough else count
                break
            model = build(graph.split_batch(count))
            if count == 1:
                self.alone = one_device(model)
            if not model._uses_order:
                return model
            try:
                refuse_if_nothing_fits(model)
            except NoFitError as error:
                if model.tables.state.sum() > model.cluster.memory.sum():
                    raise  # splitting the batch does not shrink the state
                refusal = error
                continue
            if evaluations < 1:
                self.untried = next((more for more in counts_to_try(graph) if more > count), 0)
                return model
            search = self.new_probe(model, share)
            probe(search, with_heft=True)
            self.evaluations += search.evaluations
            self.step_times[str(count)] = search.incumbent.step_time if search.fits else None
            is_better = self.chosen is None or _gains(search, self.chosen)
            self.chosen, misses = (search, 0) if is_better else (self.chosen, misses + 1)
        if self.chosen is None:
            raise refusal or NoFitError("no count of micro-batches fits.")
        return self.chosen.model


def _gains(rival: Search, chosen: Search) -> bool:
    if not chosen.fits:
        return rival.incumbent.overflow < _WORTHWHILE * chosen.incumbent.overflow
    return rival.fits and rival.incumbent.step_time < _WORTHWHILE * chosen.incumbent.step_time
